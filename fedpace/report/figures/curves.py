"""Learning curves: a measure's mean and range over seeds, by rounds, trips, time or traffic."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from fedpace.common.tasks.metrics import METRICS
from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Arm, Scenario
from fedpace.studies.trial import Trial

# A measure's words in a caption, and on its axis.
TITLES = {
    "rounds": ("round", "round"),
    "trips": ("number of trips", "trips (one user training once)"),
    "fleet_seconds": ("fleet time", "fleet time (s)"),
    "bytes": ("traffic", "bytes uploaded and downloaded"),
    "dissimilarity": ("Dissimilarity of users' gradients", "gradient dissimilarity"),
    "inexactness": ("Inexactness of local training", "inexactness (gamma)"),
    "mu": ("Adaptive mu", "mu"),
}
ARMS_PER_PANEL, GRID_POINTS = 5, 200


def figures(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the curves. Many arms are split over several panels, each with the baseline."""
    others = scenario.other_arms
    panels = max(1, math.ceil(len(others) / ARMS_PER_PANEL))
    size = math.ceil(len(others) / panels)
    for name, (x, y) in _curves(scenario).items():
        for panel in range(panels):
            arms = [scenario.baseline, *others[panel * size : (panel + 1) * size]]
            series = [_points(trial, x, y) for arm in arms for trial in arm.chosen.trials]
            if y == "mu":
                series = [points for points in series if len({p[1] for p in points.values()}) > 1]
            if any(series):
                title = TITLES[y][0] if y in TITLES else f"Test {_score_title(scenario, y)}"
                caption = f"{title} by {TITLES[x][0]}" + f" ({panel + 1} of {panels})" * (
                    panels > 1
                )
                draw = partial(_draw, scenario, arms, x, y)
                yield LazyFigure(plot.numbered(name, panel), caption, draw, 3 + 0.1 * size)


def _curves(scenario: Scenario) -> dict[str, tuple[str, str]]:
    """Return the measures on the x and y axes of each curve, by the figure's name."""
    metric, main = scenario.metric, scenario.basis.cost if scenario.basis else "rounds"
    costs = {"time": "fleet_seconds", "bytes": "bytes"}
    costs |= {"trips": "trips"} if scenario.basis else {}
    curves = {metric.name: (main, metric.test)}
    curves |= {f"{metric.name}-by-{n}": (x, metric.test) for n, x in costs.items() if x != main}
    others = "test_accuracy", "test_loss", "dissimilarity", "inexactness", "mu"
    return curves | {y.removeprefix("test_"): (main, y) for y in others}


def _score_title(scenario: Scenario, y: str) -> str:
    return scenario.metric.title if y == scenario.metric.test else y.removeprefix("test_")


def _points(trial: Trial, x: str, y: str) -> dict[int, tuple[float, float]]:
    """Return a run's points by round number."""
    return {
        round_number: (cost, value)
        for round_number, row in enumerate(trial.history, start=1)
        if (cost := row[x]) is not None and (value := row.get(y)) is not None
    }


def _draw(scenario: Scenario, arms: list[Arm], x: str, y: str, axes: Axes) -> None:
    draw_arm = _draw_at_equal_costs if scenario.basis else _draw_at_equal_rounds
    plot.legend(axes, [(line, arm.title) for arm in arms if (line := draw_arm(axes, arm, x, y))])
    axes.set(xlabel=TITLES[x][1], xlim=(0, None))
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x != "fleet_seconds"))
    if x == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    metric = scenario.metric if y == scenario.metric.test else METRICS.get(y.removeprefix("test_"))
    if not metric:
        axes.set_ylabel(TITLES[y][1])
        return
    plot.label_scores(axes.yaxis, metric, f"test {metric.title}")
    if y == scenario.metric.test:
        for level, style in ((scenario.target, "--"), (scenario.trivial_score, ":")):
            if level is not None:
                axes.axhline(level, color=plot.GREY, linewidth=0.8, linestyle=style)
        # One scale for all of a scenario's panels.
        rows = (row for arm in scenario.arms for t in arm.chosen.trials for row in t.history)
        axes.update_datalim([(0, v) for row in rows if (v := row.get(y)) is not None], False)
        axes.autoscale(axis="y")
    if not metric.rises:
        # One exploding run would flatten the rest.
        losses = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
        if losses.max() > (ceiling := 10 * float(np.median(losses))) > 0:
            axes.set_ylim(0, ceiling)


def _draw_at_equal_rounds(axes: Axes, arm: Arm, x: str, y: str) -> Line2D | None:
    """Draw the mean over the rounds that all seeds have, and each run's other rounds alone."""
    included = [points for trial in arm.chosen.included if (points := _points(trial, x, y))]
    shared = [n for n in included[0] if all(n in points for points in included)] if included else []
    line = None
    for trial in arm.chosen.trials:
        start = shared[-1] if shared and trial in arm.chosen.included else 0
        rest = [point for n, point in _points(trial, x, y).items() if n >= start]
        if len(rest) > bool(start):
            line = _draw_run(axes, arm, np.array(rest).T)
    if shared:
        xs, ys = np.array([[points[n] for n in shared] for points in included]).T
        line = _draw_mean(axes, arm, xs.mean(axis=1), ys.T, ".-" if len(shared) < 8 else "-")
    return line


def _draw_at_equal_costs(axes: Axes, arm: Arm, x: str, y: str) -> Line2D | None:
    """Draw the mean of interpolated curves, since seeds reach a round at different costs."""
    line, included = None, []
    for trial in arm.chosen.trials:
        points = np.array(list(_points(trial, x, y).values())).T
        if points.size and trial in arm.chosen.included:
            included.append(points)
        elif points.size:
            line = _draw_run(axes, arm, points)
    if included:
        start, end = max(p[0, 0] for p in included), min(p[0, -1] for p in included)
        grid = np.linspace(start, end, GRID_POINTS)
        curves = [np.interp(grid, *points) for points in included]
        line = _draw_mean(axes, arm, grid, curves, "-" if start < end else ".")
    return line


def _draw_run(axes: Axes, arm: Arm, points: ArrayLike) -> Line2D:
    return axes.plot(*np.asarray(points), ".:", color=plot.colour_of(arm), lw=0.9, ms=2)[0]


def _draw_mean(axes: Axes, arm: Arm, xs: ArrayLike, curves: ArrayLike, style: str) -> Line2D:
    colour, ys = plot.colour_of(arm), np.asarray(curves)
    axes.fill_between(xs, ys.min(axis=0), ys.max(axis=0), color=colour, alpha=0.15, lw=0)
    return axes.plot(xs, ys.mean(axis=0), style, color=colour)[0]
