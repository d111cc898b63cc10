"""The score of each sub-model against its width."""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Scenario
from fedpace.studies.trial import Trial


def figures(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the figure, if any arm has sub-models."""
    if any(trial.by_width for arm in scenario.arms for trial in arm.chosen.included):
        caption = (
            f"Test {scenario.metric.title} of the model of each width, at the last evaluation. "
            "Bars span the lowest to the highest seed."
        )
        yield LazyFigure("widths", caption, partial(_draw, scenario))


def _scores(trial: Trial) -> dict[float, float]:
    last = (row[trial.metric.test] for row in reversed(trial.history))
    whole = next((score for score in last if score is not None), None)
    return trial.by_width or ({} if whole is None else {1.0: whole})


def _draw(scenario: Scenario, axes: Axes) -> None:
    arms = [(arm, list(map(_scores, arm.chosen.included))) for arm in scenario.arms]
    widths, entries = sorted({width for _, seeds in arms for each in seeds for width in each}), []
    for index, (arm, seeds) in enumerate(arms):
        scores = [
            {n: each[width] for n, each in enumerate(seeds) if width in each} for width in widths
        ]
        shift, colours = (
            0.08 * ((index + 0.5) / len(arms) - 0.5),
            [plot.colour_of(arm)] * len(widths),
        )
        entries.append((plot.seed_ranges(axes, scores, shift, colours), arm.name))
    axes.set_xticks(range(len(widths)), [f"{width:.3g}" for width in widths])
    axes.set(xlabel="width", xlim=(-0.4, len(widths) - 0.6))
    plot.label_scores(axes.yaxis, scenario.metric, f"test {scenario.metric.title}")
    axes.grid(axis="y")
    plot.legend(axes, entries)
