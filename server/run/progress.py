"""Live progress: a bar on a terminal, and a line for each evaluation anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from common.console import err
from common.tasks.metrics import Metric
from server.storage.tables import LedgerRow, RoundRow


@contextmanager
def progress(
    first: int, last: int, metric: Metric
) -> Iterator[Callable[[RoundRow, list[LedgerRow]], None]]:
    start, score = time.monotonic(), "-"
    columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=err, refresh_per_second=4, disable=not err.is_terminal)
    task = bar.add_task(f"round {first}/{last}", total=last, completed=first - 1)

    def show(row: RoundRow, ledger: list[LedgerRow]) -> None:
        nonlocal score
        if (value := getattr(row, metric.test, None)) is not None:
            score = metric.show(value)
        left = (time.monotonic() - start) / (row.round - first + 1) * (last - row.round)
        stragglers = sum(entry.status != "complete" for entry in ledger)
        text = (
            f"round {row.round}/{last}  {metric.title} {score}  "
            f"stragglers {stragglers}/{len(ledger)}  {timedelta(seconds=round(left))} left"
        )
        bar.update(task, description=text, completed=row.round)
        if bar.disable and row.eval_seconds is not None:
            err.print(text)

    if bar.disable:
        yield show
    else:
        with bar:
            yield show
