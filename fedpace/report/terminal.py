"""The verdict and a compact table, for the end of a command."""

from rich import box
from rich.table import Column, Table

from fedpace.common.console import out, warn
from fedpace.report import scoreboard, verdict
from fedpace.report.analysis import Analysis

# The page has them all.
MOST_NOTES = 5


def show(analysis: Analysis) -> None:
    # A run on its own has given its warnings as it ran.
    for note, _ in [] if analysis.is_run else analysis.notes.most_common(MOST_NOTES):
        warn(note)
    for scenario in analysis.scenarios:
        rows = scoreboard.rows(scenario, compact=True)
        columns = (
            Column(
                title.replace(" (", "\n(").replace(" to ", "\nto "),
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
