"""Formatting of the numbers and lists in the report's sentences and tables."""

import math
from collections.abc import Iterable, Sized

from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.studies.analysis import Variant
from fedpace.studies.intervals import Estimate

EMPTY = "-"


def number(value: float | None) -> str:
    """Format a number to three significant digits, or as a whole number from 100."""
    if value is None:
        return EMPTY
    if math.isinf(value):
        return "unbounded"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def size(value: float) -> str:
    """Format a number of bytes."""
    power = min(4, int(math.log10(max(1, abs(value))) // 3))
    return f"{number(value / 1000**power)} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def seconds(value: float) -> str:
    """Format a duration."""
    return f"{number(value)} s"


def share(value: float | None) -> str:
    """Format a share as a percentage."""
    return EMPTY if value is None else f"{value:.{2 if 0 < value < 0.01 else 0}%}"


def cost(name: str, value: float | None) -> str:
    """Format an amount of rounds, trips or fleet time, such as "12 rounds"."""
    if name == "fleet_seconds":
        return f"{number(value)} s of fleet time"
    return f"{number(value)} {name.removesuffix('s' * (number(value) == '1'))}"


def signed(value: float, metric: Metric) -> str:
    """Format a difference in a score. A small one gets another digit, so that it is not zero."""
    if metric.as_percent:
        return f"{100 * value:+.{2 if 0 < abs(value) < 0.001 else 1}f}"
    if metric.is_share:
        return f"{value:+.{4 if 0 < abs(value) < 0.001 else 3}f}"
    return f"{'-' if value < 0 else '+'}{number(abs(value))}"


def interval(estimate: Estimate, metric: Metric) -> str:
    """Format a confidence interval."""
    if estimate.low is None or estimate.high is None:
        return "one seed"
    return f"{signed(estimate.low, metric)} to {signed(estimate.high, metric)}"


def difference(estimate: Estimate, metric: Metric) -> str:
    """Format a difference with its unit and its confidence interval."""
    lead = "" if estimate.margin is None else "95% interval "
    unit = "points" if metric.as_percent else f"in {metric.title}"
    return f"{signed(estimate.mean, metric)} {unit} ({lead}{interval(estimate, metric)})"


def score(value: float | None, metric: Metric) -> str:
    """Format a score, with the metric's name unless it is accuracy."""
    return metric.show(value) + ("" if metric == ACCURACY else f" {metric.title}")


def target(value: float, metric: Metric) -> str:
    """Format a target score without trailing zeros."""
    return f"{100 * value:g}%" if metric.as_percent else f"{value:g}"


def count(amount: int, noun: str) -> str:
    """Format a count with its noun, in the singular or the plural."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(words: Iterable[str]) -> str:
    """Join words as in "A, B and C"."""
    *rest, final = words
    return f"{', '.join(rest)} and {final}" if rest else final


def verb(stem: str, subjects: Sized) -> str:
    """Return a regular verb in the form that agrees with one subject or several."""
    return stem + "s" * (len(subjects) == 1)


def statuses(variant: Variant) -> str:
    """Say how many of a variant's runs have each status."""
    return ", ".join(f"{amount} {status}" for status, amount in sorted(variant.statuses.items()))


def target_status(variant: Variant) -> str:
    """Say whether the variant's finished runs reached the target."""
    ended = sum(t in variant.included or t.status == "diverged" for t in variant.trials)
    if not ended:
        return ""
    if variant.reached in (0, ended):
        return "reached" if variant.reached else "not reached"
    return f"not reached in {ended - variant.reached} of {ended} seeds"
