"""Numbers and lists as people read them."""

import math
from collections.abc import Iterable

from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.report.analysis import Variant
from fedpace.report.intervals import Estimate

NOTHING = "-"


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    if math.isinf(value):
        return "unbounded"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def size(count: float) -> str:
    power = min(4, int(math.log10(max(1, abs(count))) // 3))
    return f"{number(count / 1000**power)} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def seconds(value: float) -> str:
    return f"{number(value)} s"


def share(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.{2 if 0 < value < 0.01 else 0}%}"


def spent(cost: str, value: float | None) -> str:
    if cost == "fleet_seconds":
        return f"{number(value)} s of fleet time"
    return f"{number(value)} {cost.removesuffix('s' * (number(value) == '1'))}"


def change(difference: float, metric: Metric) -> str:
    """Percentages change by points. A small change gets another digit, to show its sign."""
    if metric.as_percent:
        return f"{100 * difference:+.{2 if 0 < abs(difference) < 0.001 else 1}f}"
    if metric.is_share:
        return f"{difference:+.{4 if 0 < abs(difference) < 0.001 else 3}f}"
    return f"{'-' if difference < 0 else '+'}{number(abs(difference))}"


def interval(estimate: Estimate, metric: Metric) -> str:
    if estimate.low is None or estimate.high is None:
        return "one seed"
    return f"{change(estimate.low, metric)} to {change(estimate.high, metric)}"


def gain(estimate: Estimate, metric: Metric) -> str:
    lead = "" if estimate.margin is None else "95% interval "
    unit = "points" if metric.as_percent else f"in {metric.title}"
    return f"{change(estimate.mean, metric)} {unit} ({lead}{interval(estimate, metric)})"


def score(value: float | None, metric: Metric) -> str:
    """With its name, unless it is accuracy."""
    return metric.show(value) + ("" if metric == ACCURACY else f" {metric.title}")


def target(value: float, metric: Metric) -> str:
    plain = f"{100 * value:g}%" if metric.as_percent else f"{value:g}"
    return plain + ("" if metric == ACCURACY else f" {metric.title}")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(words: Iterable[str]) -> str:
    *rest, final = words
    return f"{', '.join(rest)} and {final}" if rest else final


def statuses(variant: Variant) -> str:
    return ", ".join(f"{amount} {status}" for status, amount in sorted(variant.statuses.items()))


def reach(variant: Variant) -> str:
    """Whether the target was met, by the runs that have ended."""
    ended = sum(trial in variant.counted or trial.status == "diverged" for trial in variant.trials)
    if not ended:
        return ""
    if variant.reached in (0, ended):
        return "reached" if variant.reached else "not reached"
    return f"not reached in {ended - variant.reached} of {ended} seeds"
