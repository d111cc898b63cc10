"""Live progress: a bar on a terminal, and a line for each evaluation anywhere else."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from fedpace.common.config import Config
from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.console import err
from fedpace.common.tasks.metrics import Metric, column
from fedpace.server.state import ServerState
from fedpace.server.storage.tables import LedgerRow, RoundRow


def share_done(config: Config, rounds: int, clock: float) -> float:
    """Return the share that is done of the rounds or of the time, whichever will run out first."""
    return max(rounds / max(1, config.rounds), clock / (config.stop.fleet_seconds or math.inf))


@contextmanager
def progress(
    config: Config, first: ServerState, metric: Metric
) -> Iterator[Callable[[RoundRow, list[LedgerRow], float], None]]:
    """Yield a function that shows a finished round, given its rows and the clock."""
    start, score, before = time.monotonic(), "-", share_done(config, first.round, first.clock)
    title = f"personal {metric.title}" if config.has_personal_models else metric.title
    columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=err, refresh_per_second=4, disable=not err.is_terminal)
    task = bar.add_task(_position(config, first.round + 1, first.clock), total=1)

    def show(row: RoundRow, ledger: list[LedgerRow], clock: float) -> None:
        nonlocal score
        if (
            value := getattr(row, column(metric.test, config.has_personal_models), None)
        ) is not None:
            score = metric.show(value)
        done = share_done(config, row.round, clock)
        left = min(10**8, (time.monotonic() - start) / max(1e-9, done - before) * (1 - done))
        stragglers = sum(entry.status != "complete" for entry in ledger)
        trouble = f"stragglers {stragglers}/{len(ledger)}"
        trouble += "" if row.staleness is None else f"  staleness {row.staleness:.1f}"
        text = (
            f"{_position(config, row.round, clock)}  {title} {score}  {trouble}  "
            f"{timedelta(seconds=round(left))} left"
        )
        bar.update(task, description=text, completed=done)
        if bar.disable and row.eval_seconds is not None:
            err.print(text)

    if bar.disable:
        yield show
    else:
        with bar:
            yield show


def _position(config: Config, number: int, clock: float) -> str:
    text = f"round {number}" + (f"/{config.rounds}" if config.rounds < ROUND_LIMIT else "")
    budget = config.stop.fleet_seconds
    return f"{text}  {clock:,.0f}/{budget:,.0f} s" if budget else text
