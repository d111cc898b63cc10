"""The weighted mean, the trimmed mean and the median."""

import math
from itertools import pairwise

import numpy as np
from typing_extensions import override

from fedpace.common.model.weights import DeviceUpdate, Stack, Vector, Weights
from fedpace.common.parts import Need
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.storage.arrays import SpillBuffer, SpilledArrays
from fedpace.server.trips import Update

# Values at a time, so that the float64 products stay in the cache.
CHUNK = 2**15
SORTED_VALUES = 2**21


class WeightedMean(Aggregator):
    """The weighted mean, summed in float64 in the memory of one model."""

    def __init__(self) -> None:
        self._sums: Weights = []
        self._total = 0
        self._stack: Stack | None = None
        self._lanes: dict[int, int] = {}

    @override
    def add(self, update: Update) -> None:
        if not isinstance(update.arrays, DeviceUpdate):
            return self.add_arrays(update.arrays, update.work.weight)
        # The device gives the same bytes, and adds all the users of a stack in one call.
        if update.arrays.stack is not self._stack:
            self._add_stack()
        self._stack, self._lanes[update.arrays.lane] = update.arrays.stack, update.work.weight
        self._total += update.work.weight

    def add_arrays(self, arrays: Weights, weight: int) -> None:
        """Add arrays that are in memory."""
        assert not self._stack, "A round's users are all on a device, or none is."
        self._sums = self._sums or [np.zeros(array.shape) for array in arrays]
        for total, array in zip(self._sums, arrays, strict=True):
            sums, values = total.reshape(-1), array.reshape(-1)
            for start in range(0, values.size, CHUNK):
                part = slice(start, start + CHUNK)
                sums[part] += np.multiply(values[part], weight, dtype=np.float64)
        self._total += weight

    @override
    def result(self) -> Weights:
        if self._stack:
            self._add_stack()
            return [np.asarray(total) / self._total for total in self._sums]
        return [np.divide(total, self._total, out=total) for total in self._sums]

    def _add_stack(self) -> None:
        if self._stack:
            self._sums = self._stack.add_to(self._sums, self._lanes)
        self._stack, self._lanes = None, {}


class TrimmedMean(Aggregator):
    """Each coordinate's unweighted trimmed mean, or without a `trim` its median: Yin et al. 2018,
    arXiv:1803.01498. It needs the whole cohort, of which it reads a few coordinates at a time."""

    needs = frozenset({Need.INDIVIDUAL_UPDATES})

    def __init__(self, trim: float | None, spill: SpillBuffer) -> None:
        self._trim, self._spill = trim, spill
        self._users: list[SpilledArrays] = []

    @override
    def add(self, update: Update) -> None:
        self._users.append(self._spill.put(update.on_host))

    @override
    def result(self) -> Weights:
        shapes = self._users[0].shapes if self._users else []
        return [self._of(at, math.prod(shape)).reshape(shape) for at, shape in enumerate(shapes)]

    def _of(self, position: int, size: int) -> Vector:
        count, means = len(self._users), np.empty(size)
        cut = (count - 1) // 2 if self._trim is None else int(self._trim * count + 1e-9)
        # The pieces are even, since NumPy would sum a last, lone coordinate in another order.
        pieces = math.ceil(size / max(4, SORTED_VALUES // count))
        for start, end in pairwise(size * piece // max(1, pieces) for piece in range(pieces + 1)):
            columns = np.stack([user.part(position, range(start, end)) for user in self._users])
            columns.sort(axis=0)
            means[start:end] = columns[cut : count - cut].mean(axis=0, dtype=np.float64)
        return means
