"""The advice as one HTML page, and in the terminal."""

from importlib.metadata import version
from pathlib import Path

from fedpace.advice.conclusion import Conclusion
from fedpace.advice.finalists import BEST
from fedpace.common.console import out, warn
from fedpace.common.files import write_atomically
from fedpace.report import terminal
from fedpace.report.figures import curves
from fedpace.report.files import PAGE
from fedpace.report.page import TEMPLATES, RenderedFigure

TRIALS = "trials.csv"


def write_page(folder: Path, conclusion: Conclusion) -> None:
    """Write report.html and trials.csv."""
    first = list(curves.figures(conclusion.scenario))[:1] if conclusion.scenario else []
    page = TEMPLATES.get_template("advice.html").render(
        conclusion=conclusion,
        problem=conclusion.search.space.problem,
        figures=[RenderedFigure(f.name, f.caption, f.draw().encode("svg")) for f in first],
        best=(folder / BEST).read_text(encoding="utf-8"),
        version=version("fedpace"),
    )
    write_atomically(folder / TRIALS, conclusion.trials.encode())
    write_atomically(folder / PAGE, page.encode(errors="replace"))


def show(conclusion: Conclusion) -> None:
    """Print the runs' warnings, the finalists and the verdict."""
    for text in conclusion.warnings[: terminal.MAX_WARNINGS]:
        warn(text)
    out.print(terminal.table(conclusion.rows))
    terminal.show_verdict(conclusion.verdict)
