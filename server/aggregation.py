"""A weighted mean of models whose bytes do not depend on the order of arrival."""

import numpy as np

from common.weights import Weights


class OrderedMean:
    """Sums in float64 by position, holding an early arrival only until its turn."""

    def __init__(self, like: Weights) -> None:
        self._dtypes = [array.dtype for array in like]
        self._sums = [np.zeros(array.shape, np.float64) for array in like]
        self._total = 0
        self._next = 0
        self._waiting: dict[int, tuple[Weights, int]] = {}

    def add(self, position: int, weights: Weights, weight: int) -> None:
        """Every position must be added once, with weight 0 if it brings nothing."""
        self._waiting[position] = weights, weight
        while self._next in self._waiting:
            self._sum(*self._waiting.pop(self._next))
            self._next += 1

    def result(self) -> Weights | None:
        """None if no position brought anything."""
        assert not self._waiting
        if not self._total:
            return None
        means = [total / self._total for total in self._sums]
        return [
            np.asarray(mean if dtype.kind == "f" else np.rint(mean), dtype)
            for mean, dtype in zip(means, self._dtypes, strict=True)
        ]

    def _sum(self, weights: Weights, weight: int) -> None:
        if weight:
            for total, array in zip(self._sums, weights, strict=True):
                total += np.multiply(array, weight, dtype=np.float64)
            self._total += weight
