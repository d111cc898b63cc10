"""The score at each value of a sweep, on the validation data that chooses and on test data."""

import math
from collections.abc import Iterator
from functools import partial

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fedpace.common.tasks.metrics import Metric
from fedpace.report.analysis import Arm, Scenario, Variant, grouped
from fedpace.report.decomposition import MU
from fedpace.report.figures.plot import BLUE, ORANGE, LazyFigure, label_scores, legend, wrap
from fedpace.studies.labels import Choices, label, short, text

Steps = list[tuple[Choices, Variant]]


def exhibits(scenario: Scenario) -> Iterator[LazyFigure]:
    for index, (caption, steps, chosen) in enumerate(_sweeps(scenario), start=1):
        name = "sweep" if index == 1 else f"sweep-{index}"
        yield LazyFigure(name, caption, partial(_paint, scenario.metric, steps, chosen), height=2.5)


def _sweeps(scenario: Scenario) -> Iterator[tuple[str, Steps, Variant | None]]:
    scored = [arm for arm in scenario.arms if arm.score is not None]
    for arm in scored:
        if len(arm.variants) > 1:
            steps = [(variant.sweep, variant) for variant in arm.variants]
            yield f"{arm.name}: validation chose {label(arm.chosen.sweep)}", steps, arm.chosen
    # A mu in the grid makes an arm of each value.
    crossed = [arm for arm in scenario.arms if MU in _choices(arm)]
    for rest, arms in grouped(crossed, _name_without_mu).items():
        if len(arms) > 1 and any(arm.score is not None for arm in arms):
            steps = [({MU: _choices(arm)[MU]}, arm.chosen) for arm in arms]
            yield f"Each mu, with {rest}" if rest else "Each mu", steps, None


def _choices(arm: Arm) -> Choices:
    return arm.chosen.trials[0].entry.arm_choices


def _name_without_mu(arm: Arm) -> str:
    mu = label({MU: _choices(arm)[MU]})
    return ", ".join(part for part in arm.name.split(", ") if part != mu)


def _paint(metric: Metric, steps: Steps, chosen: Variant | None, axes: Axes) -> None:
    entries: list[tuple[Artist, str]] = []
    for split, colour, shift in (("validation", ORANGE, -0.05), ("test", BLUE, 0.05)):
        seeds = [list(variant.values(f"{split}_{metric.name}").values()) for _, variant in steps]
        if any(seeds):
            places = [index + shift for index in range(len(steps))]
            means = [sum(values) / len(values) if values else math.nan for values in seeds]
            lows, highs = ([end(v, default=math.nan) for v in seeds] for end in (min, max))
            axes.vlines(places, lows, highs, color=colour, alpha=0.4)
            entries.append((axes.plot(places, means, "o-", color=colour)[0], split))
    ticks = []
    for index, (choices, variant) in enumerate(steps):
        trouble = "\ndiverged" if variant.diverged else "" if variant.counted else "\nno result"
        ticks.append(wrap(", ".join(map(text, choices.values())), 12) + trouble)
        if variant is chosen:
            entries.append(
                (axes.axvspan(index - 0.3, index + 0.3, color="#eef1f5", zorder=0), "chosen")
            )
    axes.set_xticks(range(len(steps)), ticks, rotation=90 if len(steps) > 7 else 0)
    axes.set(xlabel=", ".join(map(short, steps[0][0])), xlim=(-0.5, len(steps) - 0.5))
    label_scores(axes.yaxis, metric, metric.title)
    axes.grid(axis="y")
    legend(axes, entries)
