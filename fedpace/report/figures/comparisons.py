"""Figures with a row for each arm or each change: confidence intervals, and slow users' scores."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedpace.common.tasks.metrics import Metric
from fedpace.report import scoreboard
from fedpace.report.contrasts import decompose
from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Arm, Scenario
from fedpace.studies.intervals import Estimate
from fedpace.studies.measures import group_names


def differences(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the figure of each arm's difference from the baseline."""
    arms = [arm for arm in scoreboard.ranked(scenario) if not arm.chosen.diverged]
    rows = {arm.name: (arm, gap) for arm in arms if (gap := scenario.difference(arm))}
    # A single interval reads better in the table.
    if len(rows) > 1:
        caption = f"Test {scenario.metric.title} of each arm minus that of {scenario.baseline}"
        draw = partial(_draw_intervals, scenario.metric, rows)
        yield LazyFigure("differences", caption, draw, _height(len(rows)))


def decompositions(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the figures of the gains from keeping partial work and from mu."""
    for index, (arm, mu, gains) in enumerate(decompose(scenario)):
        caption = f"Gain of {arm} (partial work kept, mu={mu:g}) over dropping it with mu=0"
        draw = partial(_draw_intervals, scenario.metric, {n: (arm, g) for n, g in gains.items()})
        yield LazyFigure(plot.numbered("keep-or-mu", index), caption, draw, _height(len(gains)))


def slow_users(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the figure of each arm's score for slow users and for the others."""
    slow, _ = group_names(scenario.metric)
    if arms := [arm for arm in scoreboard.ranked(scenario) if arm.chosen.values(slow)]:
        caption = f"Final test {scenario.metric.title} of slow users and of other users"
        draw = partial(_draw_groups, scenario.metric, arms)
        yield LazyFigure("slow-users", caption, draw, _height(len(arms) + 1))


def _draw_intervals(metric: Metric, rows: dict[str, tuple[Arm, Estimate]], axes: Axes) -> None:
    unit, gaps = 100 if metric.as_percent else 1, [gap for _, gap in rows.values()]
    axes.axvline(0, color=plot.GREY, linewidth=0.8)
    for row, (arm, gap) in enumerate(rows.values()):
        ends = [[unit * abs(end - gap.mean)] for end in (gap.low, gap.high) if end is not None]
        colour = plot.colour_of(arm)
        fill, x = colour if gap.is_significant else "white", unit * gap.mean
        axes.errorbar(x, row, xerr=ends or None, fmt="o", capsize=2.5, color=colour, mfc=fill)
    # An arm with fewer seeds has a far wider interval, which may run off the edge.
    typical = max(*(abs(gap.mean) for gap in gaps), median(gap.margin or 0 for gap in gaps))
    if limit := 3 * unit * typical:
        axes.set_xlim(*np.clip(axes.get_xlim(), -limit, limit))
    _label_rows(axes, list(rows))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel(f"difference in {metric.title}{' (points)' * metric.as_percent}")


def _draw_groups(metric: Metric, arms: list[Arm], axes: Axes) -> None:
    (slow, rest), entries = group_names(metric), []
    groups = (slow, "slow users", 1.0, -0.18), (rest, "other users", plot.PALE, 0.18)
    for measure, title, alpha, shift in groups:
        rows = [(row, arm) for row, arm in enumerate(arms) if arm.chosen.values(measure)]
        for row, arm in rows:
            score, colour = arm.chosen.mean(measure) or 0, plot.colour_of(arm)
            bar = axes.barh(row + shift, score, height=0.34, color=colour, alpha=alpha)
            axes.bar_label(bar, fmt=metric.show, padding=3, fontsize=7.5)
        if rows:
            entries.append((Patch(facecolor=plot.GREY, alpha=alpha), title))
    plot.legend(axes, entries)
    _label_rows(axes, [arm.name for arm in arms])
    axes.margins(x=0.15)
    end = min(1 if metric.is_share else np.inf, axes.get_xlim()[1])
    axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= end])
    plot.label_scores(axes.xaxis, metric, f"test {metric.title}")


def _label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [plot.wrap(name, 24) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _height(rows: int) -> float:
    return max(1.7, 0.9 + 0.33 * rows)
