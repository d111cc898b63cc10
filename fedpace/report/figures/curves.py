"""A measure against rounds, fleet time or bytes: the mean over seeds, in a band of their range."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedpace.common.tasks.metrics import METRICS
from fedpace.report.analysis import Arm, Scenario
from fedpace.report.figures.plot import COLOURS, GREY, INK, LazyFigure, label_scores, legend
from fedpace.report.trial import Trial

AXES = {
    "rounds": "round",
    "trips": "users' trips",
    "fleet_seconds": "fleet time (s)",
    "bytes": "bytes sent, both ways",
    "dissimilarity": "gradient dissimilarity",
    "inexactness": "inexactness (gamma)",
    "mu": "mu",
}
BY = {
    "rounds": " by round",
    "trips": " by users' trips",
    "fleet_seconds": " by the devices' time",
    "bytes": " by traffic",
}
CURVES = {
    "accuracy": ("test_accuracy", "Accuracy{}"),
    "loss": ("test_loss", "Loss{}"),
    "dissimilarity": ("dissimilarity", "How far users' gradients disagree"),
    "inexactness": ("inexactness", "How far local training is from done"),
    "mu": ("mu", "Adaptive mu"),
}
GRID_POINTS = 200


def _curves(scenario: Scenario) -> dict[str, tuple[str, str, str]]:
    metric, main = scenario.metric, scenario.footing.cost if scenario.footing else "rounds"
    title = metric.title[0].upper() + metric.title[1:]
    others = {"time": "fleet_seconds", "bytes": "bytes"}
    others |= {"trips": "trips"} if scenario.footing else {}
    curves = {metric.name: (main, metric.test, title + BY[main])}
    for name, x in others.items():
        curves |= {} if x == main else {f"{metric.name}-by-{name}": (x, metric.test, title + BY[x])}
    return curves | {
        name: (main, y, caption.format(BY[main])) for name, (y, caption) in CURVES.items()
    }


def exhibits(scenario: Scenario) -> Iterator[LazyFigure]:
    """Many arms are spread over several panels, each with the baseline."""
    panels = max(1, math.ceil(len(scenario.rivals) / len(COLOURS)))
    each = math.ceil(len(scenario.rivals) / panels)
    for name, (x, y, caption) in _curves(scenario).items():
        for panel in range(panels):
            arms = [scenario.baseline, *scenario.rivals[panel * each : (panel + 1) * each]]
            series = [points for arm in arms for t in _trials(arm) if (points := _points(t, x, y))]
            if y == "mu":
                series = [points for points in series if len({p[1] for p in points.values()}) > 1]
            if series:
                part = f" ({panel + 1} of {panels})" if panels > 1 else ""
                yield LazyFigure(
                    f"{name}-{panel + 1}" if panel else name,
                    caption + part,
                    partial(_paint, scenario, arms, x, y),
                    height=2.9 + 0.1 * (each + 1),
                )


def _trials(arm: Arm) -> list[Trial]:
    return [trial for trial in arm.chosen.trials if trial.history]


def _points(trial: Trial, x: str, y: str) -> dict[Any, tuple[float, float]]:
    return {
        row["rounds"]: (across, up)
        for row in trial.history
        if (across := row[x]) is not None and (up := row.get(y)) is not None
    }


def _paint(scenario: Scenario, arms: list[Arm], x: str, y: str, axes: Axes) -> None:
    colours = (INK, *COLOURS) if scenario.rivals else COLOURS
    draw = _arm_by_cost if scenario.footing else _arm
    lines = [(draw(axes, a, x, y, c), a.title) for a, c in zip(arms, colours, strict=False)]
    legend(axes, [(line, title) for line, title in lines if line])
    metric = scenario.metric if y == scenario.metric.test else METRICS.get(y.removeprefix("test_"))
    label = f"test {metric.title}" if metric else AXES[y]
    axes.set(xlabel=AXES[x], ylabel=label, xlim=(0, None))
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x != "fleet_seconds"))
    if x == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    if metric:
        label_scores(axes.yaxis, metric, label)
    if y == scenario.metric.test:
        for level, style in ((scenario.target, "--"), (scenario.guess, ":")):
            if level is not None:
                axes.axhline(level, color=GREY, linewidth=0.8, linestyle=style)
        # One scale for all of a scenario's panels.
        rows = (row for arm in scenario.arms for trial in _trials(arm) for row in trial.history)
        axes.update_datalim(
            [(0, v) for row in rows if (v := row.get(y)) is not None], updatex=False
        )
        axes.autoscale(axis="y")
    if metric and not metric.rises:
        # One exploding run would flatten the rest.
        losses = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
        if losses.max() > (ceiling := 10 * float(np.median(losses))) > 0:
            axes.set_ylim(0, ceiling)


def _arm(axes: Axes, arm: Arm, x: str, y: str, colour: str) -> Any:
    """A run that is outside the mean, or outlasts it, gets a thin line of its own."""
    counted = [points for trial in arm.chosen.counted if (points := _points(trial, x, y))]
    shared = (
        [number for number in counted[0] if all(number in p for p in counted)] if counted else []
    )
    line = None
    for trial in _trials(arm):
        start = shared[-1] if shared and trial in arm.chosen.counted else 0
        rest = [point for number, point in _points(trial, x, y).items() if number >= start]
        if len(rest) > bool(start):
            (line,) = axes.plot(*zip(*rest, strict=True), ".:", color=colour, lw=0.9, ms=2)
    if shared:
        across, up = np.array([[points[number] for number in shared] for points in counted]).T
        middle = across.mean(axis=1)
        axes.fill_between(middle, up.min(axis=1), up.max(axis=1), color=colour, alpha=0.15, lw=0)
        (line,) = axes.plot(middle, up.mean(axis=1), ".-" if len(shared) < 8 else "-", color=colour)
    return line


def _arm_by_cost(axes: Axes, arm: Arm, x: str, y: str, colour: str) -> Any:
    """Seeds reach a round at different costs, so they are averaged at equal ones."""
    line, counted = None, []
    for trial in _trials(arm):
        points = np.array(list(_points(trial, x, y).values())).T
        if points.size and trial in arm.chosen.counted:
            counted.append(points)
        elif points.size:
            (line,) = axes.plot(*points, ".:", color=colour, lw=0.9, ms=2)
    if counted:
        span = max(p[0, 0] for p in counted), min(p[0, -1] for p in counted)
        grid = np.linspace(*span, GRID_POINTS)
        up = np.array([np.interp(grid, across, values) for across, values in counted])
        axes.fill_between(grid, up.min(axis=0), up.max(axis=0), color=colour, alpha=0.15, lw=0)
        (line,) = axes.plot(grid, up.mean(axis=0), "-" if span[0] < span[1] else ".", color=colour)
    return line
