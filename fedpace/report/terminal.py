"""The report's summary in the terminal."""

from collections.abc import Collection

from rich import box
from rich.table import Column, Table

from fedpace.common.console import out, warn
from fedpace.report import scoreboard, verdict
from fedpace.report.sites import SiteTables
from fedpace.studies.analysis import Analysis

# The page lists all of them.
MAX_WARNINGS = 5


def show(analysis: Analysis) -> None:
    """Print the runs' warnings, a compact table for each scenario, and the verdict."""
    # A single run has already printed its warnings.
    for text, _ in [] if analysis.is_run else analysis.warnings.most_common(MAX_WARNINGS):
        warn(text)
    for scenario in analysis.scenarios:
        if len(analysis.scenarios) > 1:
            out.print(f"{scenario.title}: {verdict.of_scenario(scenario).headline}")
        unbroken = scenario.metric.title, scoreboard.DIFFERENCE
        out.print(table(scoreboard.rows(scenario, compact=True), unbroken))
        sites = SiteTables.of(scenario)
        for rows in filter(None, (sites.by_site, sites.matrix)):
            out.print(table(rows))
    show_verdict(verdict.of_study(analysis))


def table(rows: list[dict[str, str]], unbroken: Collection[str] = ()) -> Table:
    """Return rows of text as a table. The `unbroken` columns keep each cell on one line."""
    columns = (
        Column(
            title.replace(" (", "\n(").replace(" to ", "\nto ", 1),
            justify="right" if index else "left",
            overflow="fold",
            no_wrap=title in unbroken,
        )
        for index, title in enumerate(rows[0])
    )
    found = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        found.add_row(*row.values())
    return found


def show_verdict(found: verdict.Verdict) -> None:
    """Print a verdict's headline and its details."""
    out.print(found.headline, style="bold")
    for sentence in found.details:
        out.print(sentence)
