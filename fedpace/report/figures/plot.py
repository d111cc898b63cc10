"""The style, arm colours and drawing helpers that all figures share."""

import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from fedpace.common.tasks.metrics import Metric
from fedpace.data_prep.summary import printable
from fedpace.studies.analysis import Arm

INK, GREY = "#2b3440", "#8a94a0"
# From the colour-blind-safe palettes of Okabe and Ito, and of Paul Tol.
ARM_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#882255", "#999933", "#332288", "#cc6677", "#44aa99", "#aa4499"),
    *("#117733", "#ee8866", "#6699cc", "#997700", "#ee3377"),
)
PALE = 0.35
"""The opacity that sets other users apart from slow users in an arm's colour."""
WIDTH = 4.4

STYLE = {
    # Dollar signs in names are not TeX, and text stays selectable in the saved file.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedpace",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


@contextmanager
def _styled() -> Iterator[None]:
    with style.context(["default", STYLE]), warnings.catch_warnings():
        # An SVG's viewer finds its own font for the letters that ours lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class Plot(Figure):
    """A Matplotlib figure that shows itself in a notebook, and saves its text as text."""

    def savefig(self, *args: Any, **options: Any) -> None:
        """Save the figure in the report's style. The arguments are Matplotlib's."""
        with _styled():
            super().savefig(*args, **options)

    def encode(self, kind: str) -> bytes:
        """Return the figure as the bytes of an "svg" or "pdf" file."""
        file = BytesIO()
        # Without a date, the same numbers give the same bytes.
        self.savefig(
            file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
        )
        return file.getvalue()

    def _repr_svg_(self) -> str:
        return self.encode("svg").decode()


@dataclass(frozen=True)
class LazyFigure:
    """A figure that is drawn only when it is asked for."""

    name: str
    caption: str
    paint: Callable[[Axes], None]
    height: float = 3.0

    def draw(self) -> Plot:
        """Draw the figure."""
        with _styled():
            plot = Plot(figsize=(WIDTH, self.height), layout="constrained")
            self.paint(plot.add_subplot())
        return plot


def colour_of(arm: Arm) -> str:
    """Return the colour that an arm has in every figure of a report."""
    return INK if arm.index is None else ARM_COLOURS[arm.index % len(ARM_COLOURS)]


def numbered(name: str, index: int) -> str:
    """Return the name of one of a series of figures: `name`, `name-2`, `name-3`."""
    return f"{name}-{index + 1}" if index else name


def wrap(name: str, width: int) -> str:
    """Wrap a name to at most two lines, and shorten it if it is longer."""
    return textwrap.fill(printable(name), width, max_lines=2, placeholder="…")


def legend(axes: Axes, entries: list[tuple[Any, str]]) -> None:
    """Add a legend above the panel, where it hides no data."""
    labels = [wrap(name, 52) for _, name in entries]
    columns = max(1, 60 // (6 + max(map(len, labels))))
    handles = [handle for handle, _ in entries]
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns, handlelength=1.5)


def label_scores(axis: Axis, metric: Metric, label: str) -> None:
    """Label an axis of scores, with percentages if the metric is shown so."""
    axis.set_label_text(label)
    if metric.as_percent:
        axis.set_major_formatter(PercentFormatter(1))


def seed_ranges(
    axes: Axes,
    seeds: list[dict[int, float]],
    shift: float,
    colours: list[str],
    marker: str = "o",
    hollow: bool = False,
) -> Line2D:
    """Draw each position's mean over seeds with a bar for their range, and join the means."""
    xs, values = np.arange(len(seeds)) + shift, [list(each.values()) or [np.nan] for each in seeds]
    means = [fmean(each) for each in values]
    axes.vlines(xs, list(map(min, values)), list(map(max, values)), colors=colours, alpha=0.4)
    colour = colours[0] if len(set(colours)) == 1 else GREY
    style, fill = ("--", "white") if hollow else ("-", colour)
    (line,) = axes.plot(xs, means, style, marker=marker, color=colour, mfc=fill)
    if colour == GREY:
        axes.scatter(xs, means, 30, "white" if hollow else colours, edgecolors=colours, zorder=3)
    return line
