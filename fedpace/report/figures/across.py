"""Each arm's score from scenario to scenario, such as against the share of stragglers."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fedpace.report.analysis import Analysis, Scenario, grouped
from fedpace.report.figures.plot import COLOURS, LazyFigure, label_scores, legend, wrap
from fedpace.studies.labels import label, short, text

FIGURES = 12
MARKERS = "os^D"


def exhibits(analysis: Analysis) -> Iterator[LazyFigure]:
    for index, (axis, rest, line) in enumerate(islice(_lines(analysis), FIGURES), start=1):
        title = line[0].metric.title
        caption = f"Test {title} against {short(axis)}{f', with {rest}' * bool(rest)}"
        name = "across" if index == 1 else f"across-{index}"
        yield LazyFigure(name, f"{caption}. Bars span the seeds", partial(_paint, axis, line))


def _lines(analysis: Analysis) -> Iterator[tuple[str, str, list[Scenario]]]:
    """Scenarios that differ in one key. Scores on two datasets are not on one scale."""
    scored = [each for each in analysis.scenarios if each.has(each.metric.test)]
    for axis in reversed([key for key in analysis.scenarios[0].choices if key != "dataset"]):
        for rest, line in grouped(scored, partial(_without, axis)).items():
            if len(line) > 1 and len({each.metric for each in line}) == 1:
                yield axis, rest, line


def _without(axis: str, scenario: Scenario) -> str:
    return label({key: value for key, value in scenario.choices.items() if key != axis})


def _paint(axis: str, line: list[Scenario], axes: Axes) -> None:
    metric, names = line[0].metric, list(dict.fromkeys(a.name for each in line for a in each.arms))
    entries: list[tuple[Artist, str]] = []
    for index, (name, colour, marker) in enumerate(zip(names, cycle(COLOURS), cycle(MARKERS))):
        found = [next((arm for arm in each.arms if arm.name == name), None) for each in line]
        seeds = [list(arm.chosen.values(metric.test).values()) if arm else [] for arm in found]
        places = [place + 0.3 * ((index + 0.5) / len(names) - 0.5) for place in range(len(line))]
        lows, highs = ([end(own, default=math.nan) for own in seeds] for end in (min, max))
        axes.vlines(places, lows, highs, color=colour, alpha=0.4)
        means = [sum(own) / len(own) if own else math.nan for own in seeds]
        entries.append((axes.plot(places, means, marker=marker, color=colour)[0], name))
    axes.set_xticks(range(len(line)), [wrap(text(each.choices[axis]), 12) for each in line])
    axes.set(xlabel=short(axis), xlim=(-0.4, len(line) - 0.6))
    label_scores(axes.yaxis, metric, f"test {metric.title}")
    axes.grid(axis="y")
    legend(axes, entries)
