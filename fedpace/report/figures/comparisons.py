"""Figures with a row for each arm or each change."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedpace.common.tasks.metrics import Metric
from fedpace.report import scoreboard
from fedpace.report.analysis import Arm, Scenario
from fedpace.report.decomposition import decompose
from fedpace.report.figures.plot import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    LazyFigure,
    height_for,
    label_scores,
    legend,
    name_rows,
)
from fedpace.report.intervals import Estimate
from fedpace.report.measures import group_names


def differences(scenario: Scenario) -> Iterator[LazyFigure]:
    arms = [arm for arm in scoreboard.ranked(scenario) if not arm.chosen.diverged]
    gaps = {arm.name: gap for arm in arms if (gap := scenario.difference(arm))}
    # A single interval reads better in the table.
    if len(gaps) > 1:
        caption = (
            f"Test {scenario.metric.title} against {scenario.baseline}. Grey: no clear difference"
        )
        yield LazyFigure(
            "differences",
            caption,
            partial(_intervals, scenario.metric, gaps),
            height_for(len(gaps)),
        )


def decompositions(scenario: Scenario) -> Iterator[LazyFigure]:
    for index, parts in enumerate(decompose(scenario), start=1):
        name = "keep-or-mu" if index == 1 else f"keep-or-mu-{index}"
        caption = f"From dropping partial work at mu=0 to keeping it at mu={parts.mu:g}"
        yield LazyFigure(
            name,
            caption,
            partial(_intervals, scenario.metric, parts.gains),
            height_for(len(parts.gains)),
        )


def slow_users(scenario: Scenario) -> Iterator[LazyFigure]:
    slow, _ = group_names(scenario.metric)
    if arms := [arm for arm in scoreboard.ranked(scenario) if arm.chosen.values(slow)]:
        caption = f"The final model's {scenario.metric.title} for slow users and for the rest"
        yield LazyFigure(
            "slow-users",
            caption,
            partial(_groups, scenario.metric, arms),
            height_for(len(arms) + 1),
        )


def _intervals(metric: Metric, gaps: dict[str, Estimate], axes: Axes) -> None:
    unit = 100 if metric.as_percent else 1
    axes.axvline(0, color=INK, linewidth=0.8)
    for row, gap in enumerate(gaps.values()):
        colour = GREY if not gap.is_clear else BLUE if metric.merit(gap.mean) > 0 else ORANGE
        ends = [end for end in (gap.low, gap.high) if end is not None]
        margin = [[unit * abs(end - gap.mean)] for end in ends] or None
        axes.errorbar(unit * gap.mean, row, xerr=margin, fmt="o", color=colour, capsize=2.5)
    # An arm with fewer seeds has a far wider interval, which may run off the edge.
    reach = (
        3
        * unit
        * max(*(abs(g.mean) for g in gaps.values()), median(g.margin or 0 for g in gaps.values()))
    )
    if reach:
        axes.set_xlim(*np.clip(axes.get_xlim(), -reach, reach))
    name_rows(axes, list(gaps))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel(
        f"{'points of' if metric.as_percent else 'difference in'} {metric.title}, 95% interval"
    )


def _groups(metric: Metric, arms: list[Arm], axes: Axes) -> None:
    (slow, rest), entries = group_names(metric), []
    for measure, title, colour, shift in (
        (slow, "slow users", ORANGE, -0.18),
        (rest, "the rest", BLUE, 0.18),
    ):
        means = {row: arm.chosen.mean(measure) for row, arm in enumerate(arms)}
        known = {row + shift: mean for row, mean in means.items() if mean is not None}
        if known:
            bars = axes.barh(list(known), list(known.values()), height=0.34, color=colour)
            axes.bar_label(bars, fmt=metric.show, padding=3, fontsize=7.5)
            entries.append((bars, title))
    legend(axes, entries)
    name_rows(axes, [arm.name for arm in arms])
    axes.margins(x=0.15)
    end = min(1 if metric.is_share else np.inf, axes.get_xlim()[1])
    axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= end])
    label_scores(axes.xaxis, metric, f"test {metric.title}")
