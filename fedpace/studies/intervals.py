"""Student's t confidence intervals for a mean difference over seeds."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from scipy.special import ndtri, stdtrit

ALPHA, POWER, MAX_SEEDS = 0.05, 0.8, 1000


@dataclass(frozen=True)
class Estimate:
    """A mean difference over paired seeds, with its 95% confidence interval."""

    mean: float
    seeds: int
    stdev: float
    comparisons: int
    """How many intervals must hold together, for Bonferroni's correction."""
    resolution: float
    """The smallest step of the measure, and so the smallest margin."""
    bound: float
    """The largest possible difference, to which the interval is clipped."""

    @property
    def margin(self) -> float | None:
        """Half the interval's width, or None with one seed."""
        return self._margin(self.seeds) if self.seeds > 1 else None

    @property
    def low(self) -> float | None:
        """The interval's lower end."""
        return None if self.margin is None else max(-self.bound, self.mean - self.margin)

    @property
    def high(self) -> float | None:
        """The interval's upper end."""
        return None if self.margin is None else min(self.bound, self.mean + self.margin)

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero."""
        return self.seeds > 1 and abs(self.mean) > self._margin(self.seeds) * (1 + 1e-9)

    @property
    def is_inconclusive(self) -> bool:
        """Whether there is an interval and it includes zero."""
        return self.seeds > 1 and not self.is_significant

    @property
    def seeds_needed(self) -> int | None:
        """The seeds that would detect an inconclusive difference with 80% power, if few enough."""
        if not self.is_inconclusive:
            return None
        counts, z = range(self.seeds + 1, MAX_SEEDS + 1), float(ndtri(POWER))
        index = bisect_left(counts, True, key=lambda n: self._margin(n, z) < abs(self.mean))
        return counts[index] if index < len(counts) else None

    def _margin(self, seeds: int, z: float = 0) -> float:
        quantile = _t_quantile(seeds - 1, self.comparisons) + z
        return max(quantile * self.stdev / math.sqrt(seeds), self.resolution)


def estimate(
    values: list[float], comparisons: int = 1, resolution: float = 0, bound: float = math.inf
) -> Estimate | None:
    """Return the mean of paired differences with its interval, or None if there are none.

    Values that move in steps of `resolution` can agree by chance, so their standard deviation is
    taken to be at least that of the difference of two rounding errors.
    """
    if not values:
        return None
    mean, seeds = fmean(values), len(values)
    stdev = math.dist(values, [mean] * seeds) / math.sqrt(max(1, seeds - 1))
    stdev = max(stdev, resolution / math.sqrt(6))
    return Estimate(mean, seeds, stdev, comparisons, resolution, bound)


@cache
def _t_quantile(degrees_of_freedom: int, comparisons: int) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - ALPHA / (2 * comparisons)))
