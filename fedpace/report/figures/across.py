"""Each arm's score across scenarios, such as against the share of stragglers."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from matplotlib.axes import Axes

from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Analysis, Scenario, grouped
from fedpace.studies.labels import label, short_key, value_text

MAX_FIGURES = 12
MARKERS = "os^D"


def figures_of(analysis: Analysis) -> Iterator[LazyFigure]:
    """Yield a figure for each group of scenarios that differ in one key of the grid."""
    for index, (key, fixed, scenarios) in enumerate(islice(_groups(analysis), MAX_FIGURES)):
        caption = (
            f"Test {scenarios[0].metric.title} by {short_key(key)}{f', with {fixed}' * bool(fixed)}"
            ". Bars span the lowest to the highest seed."
        )
        yield LazyFigure(plot.numbered("across", index), caption, partial(_draw, key, scenarios))


def _groups(analysis: Analysis) -> Iterator[tuple[str, str, list[Scenario]]]:
    scored = [each for each in analysis.scenarios if each.has(each.metric.test)]
    # Scores on two datasets are not on one scale.
    for key in reversed([key for key in analysis.scenarios[0].choices if key != "dataset"]):
        for fixed, scenarios in grouped(scored, partial(_label_without, key)).items():
            if len(scenarios) > 1 and len({each.metric for each in scenarios}) == 1:
                yield key, fixed, scenarios


def _label_without(left_out: str, scenario: Scenario) -> str:
    return label({key: value for key, value in scenario.choices.items() if key != left_out})


def _draw(key: str, scenarios: list[Scenario], axes: Axes) -> None:
    metric, entries = scenarios[0].metric, []
    arms = {arm.name: arm for scenario in scenarios for arm in scenario.arms}
    for index, (name, arm) in enumerate(arms.items()):
        found = (next((a for a in each.arms if a.name == name), None) for each in scenarios)
        seeds = [each.chosen.values(metric.test) if each else {} for each in found]
        shift, marker = 0.3 * ((index + 0.5) / len(arms) - 0.5), MARKERS[index % len(MARKERS)]
        colours = [plot.colour_of(arm)] * len(seeds)
        entries.append((plot.seed_ranges(axes, seeds, shift, colours, marker=marker), name))
    ticks = [plot.wrap(value_text(each.choices[key]), 12) for each in scenarios]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set(xlabel=short_key(key), xlim=(-0.4, len(ticks) - 0.6))
    plot.label_scores(axes.yaxis, metric, f"test {metric.title}")
    axes.grid(axis="y")
    plot.legend(axes, entries)
