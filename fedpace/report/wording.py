"""Numbers and lists as people read them."""

import math
from collections.abc import Callable, Iterable

from fedpace.report.analysis import Variant
from fedpace.report.intervals import Estimate

NOTHING = "-"


def percent(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.1%}"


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


def points(difference: float) -> str:
    """Of accuracy. A small one gets another digit, so that its sign can be seen."""
    return f"{100 * difference:+.{2 if 0 < abs(difference) < 0.001 else 1}f}"


def interval(estimate: Estimate, show: Callable[[float], str] = points) -> str:
    if estimate.low is None or estimate.high is None:
        return "one seed"
    return f"{show(estimate.low)} to {show(estimate.high)}"


def gain(estimate: Estimate) -> str:
    lead = "" if estimate.margin is None else "95% interval "
    return f"{points(estimate.mean)} points ({lead}{interval(estimate)})"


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
