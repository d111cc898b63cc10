"""Student's t-intervals over seeds."""

import math
import statistics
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
        return self.margin is not None and abs(self.mean) > self.margin * (1 + 1e-9)


def estimate(values: list[float], comparisons: int = 1, resolution: float = 0) -> Estimate | None:
    """By Bonferroni's rule, `comparisons` such intervals all hold 95% of the time.

    Values that move in steps of `resolution` can agree by chance. So their spread is taken to be
    at least that of a difference of two rounding errors, and the margin at least one step.
    """
    if not values:
        return None
    count, margin = len(values), None
    if count > 1:
        quantile = float(stdtrit(count - 1, 1 - ERROR_RATE / (2 * comparisons)))
        spread = max(statistics.stdev(values), resolution / math.sqrt(6))
        margin = max(quantile * spread / math.sqrt(count), resolution)
    return Estimate(statistics.fmean(values), count, margin)
