"""Writing a report's files into the folder of its run or study."""

import os
from pathlib import Path

from fedpace.common.errors import InputError
from fedpace.common.files import write_atomically
from fedpace.report import exports, page, scoreboard, tidy
from fedpace.report.figures import across
from fedpace.report.figures.gallery import gallery
from fedpace.report.figures.plot import LazyFigure
from fedpace.report.page import RenderedFigure, Sections
from fedpace.studies.analysis import Analysis
from fedpace.studies.labels import slug

PAGE = "report.html"
# Lists the last report's figures, so that stale ones are deleted and the user's files are not.
FIGURE_LIST = "figures/.written"


def write_report(analysis: Analysis) -> Path:
    """Write the page, tables and figures, and return the page's path."""
    files = {"summary.csv": tidy.summary(analysis).encode()}
    for table in (tidy.runs, tidy.curves, tidy.differences, tidy.decomposition):
        files[f"tables/{table.__name__}.csv"] = table(analysis).encode()
    if analysis.tuning:
        files["tables/tuning.csv"] = tidy.runs(analysis.tuning).encode()
    results = scoreboard.all_rows(analysis)
    files["tables/results.md"] = exports.markdown(results).encode()
    files["tables/results.tex"] = exports.latex(results).encode()
    figures: dict[str, bytes] = {}
    overview, sections = _draw({"across": list(across.figures_of(analysis))}, "", figures), []
    for index, scenario in enumerate(analysis.scenarios, start=1):
        prefix = f"{index} {slug(scenario.title)}" if len(analysis.scenarios) > 1 else ""
        sections.append(_draw(gallery(scenario), prefix, figures))
    files |= {f"figures/{name}": content for name, content in figures.items()}
    files[FIGURE_LIST] = "\n".join(figures).encode()
    files[PAGE] = page.render(analysis, overview["across"], sections).encode(errors="replace")
    try:
        listed = analysis.folder / FIGURE_LIST
        stale = set(listed.read_bytes().split()) if listed.exists() else set()
        for name, content in files.items():
            (analysis.folder / name).parent.mkdir(exist_ok=True)
            write_atomically(analysis.folder / name, content)
        for path in listed.parent.iterdir():
            if os.fsencode(path.name) in stale and path.name not in figures:
                path.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write the report: {error.filename}: {error.strerror}. Make the folder "
            "writable, or report on a copy of it."
        ) from error
    return analysis.folder / PAGE


def _draw(wanted: dict[str, list[LazyFigure]], prefix: str, figures: dict[str, bytes]) -> Sections:
    """Render each section's figures, and add their files to `figures`."""
    sections: Sections = {}
    for section, lazy_figures in wanted.items():
        sections[section] = []
        for figure in lazy_figures:
            plot, stem = figure.draw(), slug(f"{prefix} {figure.name}", limit=120)
            svg = figures[f"{stem}.svg"] = plot.encode("svg")
            # The layout is the slowest step, and the PDF can reuse the SVG's.
            plot.set_layout_engine(None)
            figures[f"{stem}.pdf"] = plot.encode("pdf")
            sections[section].append(RenderedFigure(stem, figure.caption, svg))
    return sections
