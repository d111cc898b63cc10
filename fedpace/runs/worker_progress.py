"""Progress of runs in other processes: a bar on a terminal, and a line now and then elsewhere."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from fedpace.common.config.experiment import ROUNDS
from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.runs.worker_pool import RunJob
from fedpace.server.run.progress import share_done
from fedpace.server.storage.run_record import RunRecord

SECONDS_BETWEEN_LINES = 60


class Tracker:
    def __init__(self, tasks: list[RunJob]) -> None:
        self._left = {t.folder: _work_left(t) for t in tasks}
        self._runs, self._rounds, self._played = len(tasks), sum(self._left.values()), 0.0
        self._start = self._last_line = time.monotonic()
        columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
        live = err.is_terminal or err.is_jupyter
        self._bar = Progress(*columns, console=err, transient=True, disable=not live)
        self._line = self._bar.add_task("starting", total=self._rounds)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def watch(self, under_way: list[RunJob]) -> None:
        for task in under_way:
            left = _work_left(task)
            self._played += self._left[task.folder] - left
            self._left[task.folder] = left
        completed = self._rounds - sum(self._left.values())
        self._bar.update(self._line, description=self._state(), completed=completed)
        if self._bar.disable and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._print(self._state())

    def finish(self, task: RunJob, text: str) -> None:
        del self._left[task.folder]
        self._print(f"[{self._state()}] {text}")

    def _state(self) -> str:
        state = f"{self._runs - len(self._left)}/{self._runs} runs"
        if not (self._played > 0 and self._left):
            return state
        seconds = (time.monotonic() - self._start) / self._played * sum(self._left.values())
        return f"{state}, {timedelta(seconds=round(seconds))} left"

    def _print(self, text: str) -> None:
        self._last_line = time.monotonic()
        err.print(text)


def _work_left(task: RunJob) -> float:
    """In rounds. How many fit into a budget of time is unknown, so all such runs count alike."""
    done = 0.0
    with suppress(InputError):
        if task.folder:
            record = RunRecord.read(task.folder)
            done = share_done(task.config, record.rounds_done, record.fleet_seconds or 0)
    return (1 - done) * (ROUNDS if task.config.stop.fleet_seconds else task.config.rounds)
