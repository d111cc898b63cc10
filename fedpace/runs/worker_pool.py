"""Worker processes that stay warm from one run to the next, and end when we do."""

import os
import select
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedpace.common.config import Config
from fedpace.server.storage.run_record import Runtime

# -P keeps the working folder, and any server.py in it, off the import path.
WORKER = [sys.executable, "-P", "-m", "fedpace.runs.worker"]
SECONDS_TO_SAVE = 10.0
TICK = 0.5


class RunJob(BaseModel):
    config: Config
    folder: Path | None = None
    """Without one, the task is only to build the model, and give its initial weights' digest."""
    runtime: Runtime = Runtime()
    resume: bool = False


class JobResult(BaseModel):
    error: str | None = None
    bad_input: bool = False
    initial_sha256: str | None = None
    """None for a model that starts otherwise each time."""


class _Worker:
    def __init__(self, backend: tuple[str, str]) -> None:
        self.backend = backend
        """The engine and the device, which a process can choose only once."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            WORKER,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Ctrl-C then reaches us alone, and we pass it on once.
            process_group=0,
        )
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        return self._replies.fileno()

    def give(self, task: RunJob) -> None:
        # A dead worker is found when its answer is read.
        with suppress(BrokenPipeError):
            self._requests.write(task.model_dump_json().encode() + b"\n")
            self._requests.flush()

    def answer(self) -> JobResult:
        if self.process.poll() is None and (line := self._replies.readline()).endswith(b"\n"):
            return JobResult.model_validate_json(line)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SECONDS_TO_SAVE)
        if self.process.returncode == -9:
            return JobResult(error="Its process was killed, perhaps for lack of memory.")
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        code = self.process.returncode
        return JobResult(error=f"Its process ended with code {code}, after saying {last_line!r}.")

    def close(self) -> None:
        self.process.kill()
        self.process.wait(30)
        for file in (self._requests, self._replies, self._log):
            with suppress(OSError):
                file.close()


class WorkerPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, RunJob] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for worker in self._busy:
                worker.process.terminate()
            end = time.monotonic() + SECONDS_TO_SAVE
            for worker in self._busy:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0, end - time.monotonic()))
        finally:
            for worker in (*self._busy, *self._idle):
                worker.close()

    def work(
        self, tasks: Iterable[RunJob], watch: Callable[[list[RunJob]], None] = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        """Outcomes as they come. Meanwhile `watch` is shown the tasks under way."""
        waiting = deque(tasks)
        while waiting or self._busy:
            while waiting and len(self._busy) < self.size:
                worker = self._worker_for(waiting[0].config)
                self._busy[worker] = waiting.popleft()
                worker.give(self._busy[worker])
            ready = select.select(list(self._busy), [], [], TICK)[0]
            watch(list(self._busy.values()))
            for worker in [w for w in self._busy if w in ready or w.process.poll() is not None]:
                outcome = worker.answer()
                task = self._busy.pop(worker)
                # Whatever went wrong may have left threads or state behind.
                if outcome.error:
                    worker.close()
                else:
                    self._idle.append(worker)
                yield task, outcome

    def _worker_for(self, config: Config) -> _Worker:
        backend = config.train.engine, config.train.device
        if worker := next((each for each in self._idle if each.backend == backend), None):
            self._idle.remove(worker)
            return worker
        # Arms on two engines take turns, so as many again may wait warm.
        if len(self._idle) + len(self._busy) >= 2 * self.size:
            self._idle.pop(0).close()
        return _Worker(backend)
