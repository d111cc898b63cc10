"""Showing the progress of runs that worker processes train."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from fedpace.common.config.experiment import ROUNDS
from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.runs.worker import RunJob
from fedpace.server.run.progress import share_done
from fedpace.server.storage.run_record import RunRecord

SECONDS_BETWEEN_LINES = 60


class RunProgress:
    """A progress bar in a terminal or a notebook, and an occasional line of text elsewhere."""

    def __init__(self, jobs: list[RunJob]) -> None:
        self._left = {job.folder: _rounds_left(job) for job in jobs}
        self._runs, self._rounds, self._trained = len(jobs), sum(self._left.values()), 0.0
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

    def watch(self, running: list[RunJob]) -> None:
        """Update the display from the records of the running jobs."""
        for job in running:
            left = _rounds_left(job)
            self._trained += self._left[job.folder] - left
            self._left[job.folder] = left
        completed = self._rounds - sum(self._left.values())
        self._bar.update(self._line, description=self._state(), completed=completed)
        if self._bar.disable and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._print(self._state())

    def finish(self, job: RunJob, text: str | None = None) -> None:
        """Count a job as finished, and print any `text` about it."""
        del self._left[job.folder]
        if text:
            self._print(f"[{self._state()}] {text}")

    def _state(self) -> str:
        state = f"{self._runs - len(self._left)}/{self._runs} runs"
        if not (self._trained > 0 and self._left):
            return state
        seconds = (time.monotonic() - self._start) / self._trained * sum(self._left.values())
        return f"{state}, {timedelta(seconds=round(seconds))} left"

    def _print(self, text: str) -> None:
        self._last_line = time.monotonic()
        err.print(text)


def _rounds_left(job: RunJob) -> float:
    """Return the rounds still to train. A run with a time budget counts as the default length."""
    done = 0.0
    with suppress(InputError):
        if job.folder:
            record = RunRecord.read(job.folder)
            done = share_done(job.config, record.rounds_done, record.fleet_seconds or 0)
    return (1 - done) * (ROUNDS if job.config.stop.fleet_seconds else job.config.rounds)
