"""The weighted mean, of whole models and of sub-models."""

from itertools import repeat

import numpy as np
from typing_extensions import override

from fedpace.common.model.weights import DeviceUpdate, Stack, Weights
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.codecs import Codec
from fedpace.server.algorithms.pipeline import AlgorithmPipeline
from fedpace.server.state import PartState
from fedpace.server.submodels import TRAINED_WIDTHS
from fedpace.server.trips import Update

# Values at a time, so that the float64 products stay in the cache.
CHUNK = 2**15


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
                product = values[start : start + CHUNK].astype(np.float64)
                product *= weight
                sums[start : start + CHUNK] += product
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


class CoveredMean(Aggregator):
    """Each weight's weighted mean over the users who trained it. One that nobody trained stays as
    it is. If all have the full model, the bytes are those of `WeightedMean`."""

    def __init__(self, codec: Codec, pipeline: AlgorithmPipeline, trained: list[float]) -> None:
        """`trained` has the widths of earlier rounds' updates."""
        self._codec, self._pipeline = codec, pipeline
        self._trained, self._added = set(trained), set[float]()
        self._sums, self._totals = (
            [np.zeros(array.shape) for array in codec.unchanged] for _ in range(2)
        )

    @override
    def add(self, update: Update) -> None:
        weight, views = (
            update.work.weight,
            map(self._codec.by_array, (self._sums, self._totals, update.on_host)),
        )
        indexers = update.coverage.indexers if update.coverage else repeat(...)
        for sums, totals, values, index in zip(*views, indexers, strict=False):
            sums[index] += np.multiply(values[index], weight, dtype=np.float64)
            totals[index] += weight
        self._added.add(update.work.width)

    @override
    def result(self) -> Weights:
        if not self._added:
            return []
        self._trained |= self._added
        covered = [totals > 0 for totals in self._totals]
        if self._codec.vector.size and not covered[0].all():
            self._pipeline.set_trained(covered[0])
        arrays = zip(self._sums, self._totals, self._codec.unchanged, covered, strict=True)
        return [
            np.divide(sums, totals, out=before.astype(np.float64), where=where)
            for sums, totals, before, where in arrays
        ]

    @override
    def snapshot(self) -> dict[str, PartState]:
        return {TRAINED_WIDTHS: PartState.of({"widths": sorted(self._trained)}, {})}
