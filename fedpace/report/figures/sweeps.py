"""The validation and test scores at each value of a sweep."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fedpace.common.tasks.metrics import Metric
from fedpace.report.contrasts import MU
from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Arm, Scenario, Variant, grouped
from fedpace.studies.labels import Choices, label, short_key, value_text


class _Point(NamedTuple):
    choices: Choices
    arm: Arm
    variant: Variant


def figures(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield a figure for each arm's sweep, and for each group of arms that differ only in mu."""
    for index, (caption, points, chosen) in enumerate(_sweeps(scenario)):
        draw = partial(_draw, scenario.metric, points, chosen)
        yield LazyFigure(plot.numbered("sweep", index), caption, draw, height=2.5)


def _sweeps(scenario: Scenario) -> Iterator[tuple[str, list[_Point], Variant | None]]:
    for arm in scenario.arms:
        if arm.score is not None and len(arm.variants) > 1:
            points = [_Point(variant.sweep, arm, variant) for variant in arm.variants]
            yield f"{arm.name}: {label(arm.chosen.sweep)} was chosen", points, arm.chosen
    # A mu in the grid makes an arm of each value.
    with_mu = [arm for arm in scenario.arms if _mu(arm)]
    for rest, arms in grouped(with_mu, _name_without_mu).items():
        if len(arms) > 1 and any(arm.score is not None for arm in arms):
            points = [_Point(_mu(arm), arm, arm.chosen) for arm in arms]
            yield f"Score by mu{f', with {rest}' * bool(rest)}", points, None


def _mu(arm: Arm) -> Choices:
    return {key: v for key, v in arm.chosen.trials[0].entry.arm_choices.items() if key == MU}


def _name_without_mu(arm: Arm) -> str:
    return ", ".join(part for part in arm.name.split(", ") if part != label(_mu(arm)))


def _draw(metric: Metric, points: list[_Point], chosen: Variant | None, axes: Axes) -> None:
    entries: list[tuple[Artist, str]] = []
    colours, ticks = [plot.colour_of(point.arm) for point in points], []
    for split, shift in (("validation", -0.05), ("test", 0.05)):
        seeds = [point.variant.values(f"{split}_{metric.name}") for point in points]
        if any(seeds):
            line = plot.seed_ranges(axes, seeds, shift, colours, hollow=split == "validation")
            entries.append((line, split))
    for index, (choices, _, variant) in enumerate(points):
        trouble = "\ndiverged" if variant.diverged else "" if variant.included else "\nno result"
        ticks.append(plot.wrap(", ".join(map(value_text, choices.values())), 12) + trouble)
        if variant is chosen:
            band = axes.axvspan(index - 0.3, index + 0.3, color="#eef1f5", zorder=0)
            entries.append((band, "chosen"))
    axes.set_xticks(range(len(points)), ticks, rotation=90 if len(points) > 7 else 0)
    axes.set(xlabel=", ".join(map(short_key, points[0].choices)), xlim=(-0.5, len(points) - 0.5))
    plot.label_scores(axes.yaxis, metric, metric.title)
    axes.grid(axis="y")
    plot.legend(axes, entries)
