"""Student's t-intervals over seeds."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from scipy.special import stdtrit

ERROR_RATE = 0.05


@dataclass(frozen=True)
class Estimate:
    mean: float
    seeds: int
    margin: float | None
    """Half the interval's width. One seed gives none."""

    @property
    def low(self) -> float | None:
        return None if self.margin is None else self.mean - self.margin

    @property
    def high(self) -> float | None:
        return None if self.margin is None else self.mean + self.margin

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin


def estimate(values: list[float], comparisons: int = 1) -> Estimate | None:
    """By Bonferroni's rule, `comparisons` such intervals all hold 95% of the time."""
    if not values:
        return None
    count, margin = len(values), None
    if count > 1:
        quantile = float(stdtrit(count - 1, 1 - ERROR_RATE / (2 * comparisons)))
        margin = quantile * statistics.stdev(values) / math.sqrt(count)
    return Estimate(statistics.fmean(values), count, margin)


def paired(
    ours: Mapping[int, float], theirs: Mapping[int, float], comparisons: int
) -> Estimate | None:
    """Ours minus theirs, at the seeds that both have."""
    return estimate([ours[seed] - theirs[seed] for seed in ours if seed in theirs], comparisons)
