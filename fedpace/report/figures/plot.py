"""One look for every figure, in the page, in a paper and in a notebook."""

import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedpace.common.tasks.metrics import Metric
from fedpace.data_prep.summary import printable

INK, GREY = "#2b3440", "#8a94a0"
# Okabe and Ito's, which people with colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK, AMBER = COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
WIDTH = 4.4

STYLE = {
    # A name's dollar signs are not mathematics, and its letters stay text in the file.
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
def styled() -> Iterator[None]:
    with style.context(["default", STYLE]), warnings.catch_warnings():
        # An SVG's viewer finds its own font for the letters that ours lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class Plot(Figure):
    """A Matplotlib figure that shows itself in a notebook, and saves its text as text."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with styled():
            super().savefig(*args, **options)

    def encode(self, kind: str) -> bytes:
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
        with styled():
            plot = Plot(figsize=(WIDTH, self.height), layout="constrained")
            self.paint(plot.add_subplot())
        return plot


def wrap(name: str, width: int) -> str:
    return textwrap.fill(printable(name), width, max_lines=2, placeholder="…")


def legend(axes: Axes, entries: list[tuple[Any, str]]) -> None:
    """Above the panel, where it hides nothing."""
    labels = [wrap(name, 52) for _, name in entries]
    columns = max(1, 60 // (6 + max(map(len, labels))))
    handles = [handle for handle, _ in entries]
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns, handlelength=1.5)


def label_scores(axis: Axis, metric: Metric, label: str) -> None:
    axis.set_label_text(label)
    if metric.as_percent:
        axis.set_major_formatter(PercentFormatter(1))


def name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [wrap(name, 24) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def height_for(rows: int) -> float:
    return max(1.7, 0.9 + 0.33 * rows)
