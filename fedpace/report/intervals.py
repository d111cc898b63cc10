"""Student's t-intervals over seeds."""

import math
import statistics
from bisect import bisect_left
from dataclasses import dataclass, replace

from scipy.special import ndtri, stdtrit

ERROR_RATE = 0.05
POWER, MOST_SEEDS = 0.8, 1000


@dataclass(frozen=True)
class Estimate:
    mean: float
    seeds: int
    margin: float | None
    """Half the interval's width. One seed gives none."""
    seeds_to_settle: int | None = None
    """Where it holds zero, unless MOST_SEEDS would not do."""
    bound: float = math.inf
    """No true value can be further from zero, so the interval stops there."""

    @property
    def low(self) -> float | None:
        return None if self.margin is None else max(-self.bound, self.mean - self.margin)

    @property
    def high(self) -> float | None:
        return None if self.margin is None else min(self.bound, self.mean + self.margin)

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin * (1 + 1e-9)


def estimate(values: list[float], comparisons: int = 1, resolution: float = 0) -> Estimate | None:
    """By Bonferroni's rule, `comparisons` such intervals all hold 95% of the time.

    Values that move in steps of `resolution` can agree by chance. So their spread is taken to be
    at least that of a difference of two rounding errors, and the margin at least one step.
    """
    if not values:
        return None
    count, mean = len(values), statistics.fmean(values)
    if count == 1:
        return Estimate(mean, count, None)
    spread = max(statistics.stdev(values), resolution / math.sqrt(6))

    def margin(seeds: int, slack: float = 0) -> float:
        quantile = float(stdtrit(seeds - 1, 1 - ERROR_RATE / (2 * comparisons)))
        return max((quantile + slack) * spread / math.sqrt(seeds), resolution)

    if (found := Estimate(mean, count, margin(count))).is_clear:
        return found
    more, slack = range(count + 1, MOST_SEEDS + 1), float(ndtri(POWER))
    place = bisect_left(more, True, key=lambda seeds: margin(seeds, slack) < abs(mean))
    return replace(found, seeds_to_settle=more[place] if place < len(more) else None)
