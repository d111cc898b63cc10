"""The report's summary in the terminal."""

from rich import box
from rich.table import Column, Table

from fedpace.common.console import out, warn
from fedpace.report import scoreboard, verdict
from fedpace.studies.analysis import Analysis

# The page lists all of them.
MAX_WARNINGS = 5


def show(analysis: Analysis) -> None:
    """Print the runs' warnings, a compact table for each scenario, and the verdict."""
    # A single run has already printed its warnings.
    for text, _ in [] if analysis.is_run else analysis.warnings.most_common(MAX_WARNINGS):
        warn(text)
    for scenario in analysis.scenarios:
        rows = scoreboard.rows(scenario, compact=True)
        columns = (
            Column(
                title.replace(" (", "\n(").replace(" to ", "\nto ", 1),
                justify="right" if index else "left",
                overflow="fold",
                no_wrap=title in (scenario.metric.title, scoreboard.DIFFERENCE),
            )
            for index, title in enumerate(rows[0])
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*row.values())
        if len(analysis.scenarios) > 1:
            out.print(f"{scenario.title}: {verdict.of_scenario(scenario).headline}")
        out.print(table)
    found = verdict.of_study(analysis)
    out.print(found.headline, style="bold")
    for sentence in found.details:
        out.print(sentence)
