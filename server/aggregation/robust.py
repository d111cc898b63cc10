"""Aggregates that faulty users cannot move far. They need the whole cohort, of which they read a
few coordinates at a time."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.model.weights import Vector, Weights
from fedpace.common.parts import Need
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.means import WeightedMean
from fedpace.server.storage.arrays import SpillBuffer, SpilledArrays
from fedpace.server.trips import Update

SORTED_VALUES = 2**21


class RobustAggregator(Aggregator):
    """Keeps a cohort's updates, of which it allows for a share `trim` to be faulty."""

    needs = frozenset({Need.INDIVIDUAL_UPDATES, Need.WHOLE_MODEL})

    def __init__(self, trim: float | None, spill: SpillBuffer) -> None:
        self._trim, self._spill = trim, spill
        self._users: list[SpilledArrays] = []

    @override
    def add(self, update: Update) -> None:
        self._users.append(self._spill.put(update.on_host))

    def _faulty(self) -> int:
        count = len(self._users)
        return (count - 1) // 2 if self._trim is None else int(self._trim * count + 1e-9)

    def _columns(self, position: int) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield the pieces of one flattened array, each with a row for each user."""
        size = math.prod(self._users[0].shapes[position])
        # The pieces are even, since NumPy would sum a last, lone coordinate in another order.
        pieces = math.ceil(size / max(4, SORTED_VALUES // len(self._users)))
        for start, end in pairwise(size * piece // max(1, pieces) for piece in range(pieces + 1)):
            rows = [user.part(position, range(start, end)) for user in self._users]
            yield slice(start, end), np.stack(rows)


class TrimmedMean(RobustAggregator):
    """Each coordinate's unweighted trimmed mean, or without a `trim` its median: Yin et al. 2018,
    arXiv:1803.01498."""

    @override
    def result(self) -> Weights:
        shapes = self._users[0].shapes if self._users else []
        return [self._of(at, math.prod(shape)).reshape(shape) for at, shape in enumerate(shapes)]

    def _of(self, position: int, size: int) -> Vector:
        count, cut, means = len(self._users), self._faulty(), np.empty(size)
        for piece, columns in self._columns(position):
            columns.sort(axis=0)
            means[piece] = columns[cut : count - cut].mean(axis=0, dtype=np.float64)
        return means


class Krum(RobustAggregator):
    """The mean of the `keep` updates with the least summed squared distance to their n - f - 2
    nearest neighbours: Blanchard et al. 2017, arXiv:1703.02757."""

    def __init__(self, trim: float | None, keep: int, spill: SpillBuffer) -> None:
        super().__init__(trim, spill)
        self._keep = keep

    @override
    def result(self) -> Weights:
        from scipy.spatial.distance import pdist, squareform

        if not (count := len(self._users)):
            return []
        distances = np.zeros(count * (count - 1) // 2)
        for position in range(len(self._users[0].shapes)):
            for _, columns in self._columns(position):
                distances += pdist(columns, "sqeuclidean")
        # The method needs n > 2f + 2, so a small cohort allows for fewer faults.
        faulty = max(0, min(self._faulty(), (count - 3) // 2))
        nearest = np.sort(squareform(distances), axis=1)[:, 1 : count - faulty - 1]
        mean = WeightedMean()
        for index in np.sort(np.argsort(nearest.sum(axis=1), kind="stable")[: self._keep]):
            mean.add_arrays(self._users[index].take(), 1)
        return mean.result()
