"""The sites' statistics side by side, in the terminal and as CSV."""

import csv
import io
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from fedpace.common.console import out, warn
from fedpace.common.data.summaries import SMALLEST_CELL, described_columns
from fedpace.server.run.survey import Survey
from fedpace.server.storage.tables import as_cell

SHOWN_COLUMNS, SHOWN_CELLS = 40, 12
WITHHELD = "*"


class Line(NamedTuple):
    """One figure, with its value at each site."""

    column: str
    figure: str
    values: list[float | None]


def lines(survey: Survey) -> Iterator[list[Line]]:
    """Yield the rows of the table, in a group for each column and the label's first."""
    sites = survey.sites.values()
    yield [Line("", "training rows", [site.rows for site in sites])]
    columns = list(enumerate(described_columns(survey.data_schema)))
    for index, (name, categories, features, _) in [columns[-1], *columns[:-1]]:
        found = [site.columns[index] for site in sites]
        group = [Line(name, "missing", [each.gaps for each in found])] if features else []
        if not categories:
            group.append(Line(name, "mean", [each.mean for each in found]))
            group.append(Line(name, "standard deviation", [each.std for each in found]))
        for cell, title in enumerate([f"is {c}" for c in categories] or _bins(survey.edges[index])):
            counts = (each.cells[cell] if cell < len(each.cells) else None for each in found)
            group.append(Line(name, title, list(counts)))
        yield group


def _bins(edges: list[float]) -> list[str]:
    inner = [f"from {low:g} to {high:g}" for low, high in pairwise(edges)]
    return [f"under {edges[0]:g}", *inner, f"{edges[-1]:g} or more"] if edges else []


def show(survey: Survey) -> None:
    """Print the table, and any columns whose units seem to differ."""
    sites = (Column(name, justify="right", overflow="fold") for name in survey.sites)
    table, groups = Table("column", "", *sites, box=box.SIMPLE_HEAD), list(lines(survey))
    for group in groups[:SHOWN_COLUMNS]:
        for number, (column, figure, values) in enumerate(group[:SHOWN_CELLS]):
            table.add_row("" if number else column, figure, *map(_shown, values))
    out.print(table)
    if len(groups) > SHOWN_COLUMNS or max(map(len, groups)) > SHOWN_CELLS:
        out.print("Some rows are left out. -o FILE.csv writes them all.")
    if any(None in line.values for group in groups for line in group):
        out.print(
            f"{WITHHELD} is withheld, as it would reveal a count below {SMALLEST_CELL} or below "
            "the site's own minimum."
        )
    for finding in survey.findings:
        warn(finding)


def _shown(value: float | None) -> str:
    if value is None:
        return WITHHELD
    return (
        f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e12 else f"{value:.3g}"
    )


def as_csv(survey: Survey) -> bytes:
    """Return the whole table. A withheld figure is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, ["column", "figure", *survey.sites]))
    for column, figure, values in (line for group in lines(survey) for line in group):
        writer.writerow([as_cell(column), figure, *values])
    return text.getvalue().encode()
