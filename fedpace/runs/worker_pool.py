"""A pool of worker processes that are reused from run to run and never outlive their parent."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest.mock import patch

import loky
from loky.backend import resource_tracker as loky_resource_tracker
from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.environment import NO_SPINNING, gpus
from fedpace.runs.pool import PROGRESS_SECONDS, Pool, Watch
from fedpace.runs.worker import JobResult, RunJob, execute, initialize

__all__ = ["JobResult", "RunJob", "WorkerPool", "stop_resource_trackers"]

CHECKPOINT_SECONDS = 10.0
# It keeps the working folder off the import path, where a user's file could hide a library.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_WORKER_ENVIRONMENT = {
    **_SAFE_PATH,
    **NO_SPINNING,
    # loky would take TensorFlow's caches for a leak, and replace the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # A dump of stacks would bury the last line that a crashed worker printed.
    "PYTHONFAULTHANDLER": "",
}
_TRACKERS: Any = resource_tracker._resource_tracker, loky_resource_tracker._resource_tracker


class WorkerPool(Pool):
    """Up to `size` jobs at a time, each in a worker process, and at most one on each GPU."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[_Worker] = []
        self._busy: dict[Future[JobResult], tuple[_Worker, RunJob]] = {}

    @override
    def __exit__(self, *_: object) -> None:
        try:
            self.cancel()
        finally:
            for worker in self._idle:
                worker.close()

    @override
    def cancel(self) -> None:
        busy, self._busy = self._busy, {}
        try:
            saving = [future for future, (worker, _) in busy.items() if worker.interrupt()]
            wait(saving, CHECKPOINT_SECONDS)
        finally:
            for worker, _ in busy.values():
                worker.close()

    @override
    def threads_for(self, jobs: int) -> int:
        return max(1, self._size // max(1, jobs))

    @override
    def work(
        self, jobs: Iterable[RunJob], watch: Watch = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        waiting = deque(jobs)
        while waiting or self._busy:
            while waiting and (worker := self._worker_for(waiting[0].config)):
                job = waiting.popleft()
                self._busy[worker.submit(job)] = worker, job
            done, _ = wait(self._busy, PROGRESS_SECONDS, FIRST_COMPLETED)
            watch([job for _, job in self._busy.values()])
            for future in done:
                worker, job = self._busy.pop(future)
                crash = future.exception()
                result = JobResult(error=worker.describe(crash)) if crash else future.result()
                # A failed job may have left threads or state behind.
                if result.error:
                    worker.close()
                else:
                    self._idle.append(worker)
                yield job, result

    @cached_property
    def _cards(self) -> list[str]:
        """Without any, one worker starts all the same, to report what CUDA says."""
        return gpus() or [""]

    def _worker_for(self, config: Config) -> "_Worker | None":
        """Return a worker for the config, or None if all cores or all cards are busy."""
        taken = {worker.backend.card for worker, _ in self._busy.values()}
        cards = [c for c in self._cards if c not in taken] if config.train.device == "gpu" else None
        if len(self._busy) >= self._size or cards == []:
            return None
        backend = _Backend(config.train.engine, cards[0] if cards else None)
        if worker := next((each for each in self._idle if each.backend == backend), None):
            self._idle.remove(worker)
            return worker
        # Arms on two engines alternate, so up to `size` more workers may stay idle.
        if len(self._idle) + len(self._busy) >= 2 * self._size:
            self._idle.pop(0).close()
        return _Worker(backend)


class _Backend(NamedTuple):
    """The engine and any GPU of a process, which it can choose only once."""

    engine: str
    card: str | None


class _Worker:
    """One process with an executor to itself, since a crash fails every job of an executor."""

    def __init__(self, backend: _Backend) -> None:
        self.backend = backend
        card = {"CUDA_VISIBLE_DEVICES": backend.card} if backend.card else {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A Connection is how a file descriptor is passed to a spawned process.
        self._log_handle = Connection(os.dup(self._log.fileno()))
        _start_resource_trackers()
        self._executor = loky.ProcessPoolExecutor(
            max_workers=1,
            context=loky.backend.get_context("loky"),
            initializer=initialize,
            initargs=(os.getpid(), self._log_handle, _import_path(os.environ.get("PYTHONPATH"))),
            env=_WORKER_ENVIRONMENT | card,
        )
        with _spawning():
            self._pid: Future[int] = self._executor.submit(os.getpid)

    def submit(self, job: RunJob) -> Future[JobResult]:
        future = Future[JobResult]()
        try:
            future = self._executor.submit(execute, job)
        except loky.BrokenProcessPool as error:
            future.set_exception(error)
        return future

    def interrupt(self) -> bool:
        """Ask the process to checkpoint its run, and return whether it had started at all."""
        if started := self._pid.done() and not self._pid.exception():
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGTERM)
        return started

    def describe(self, crash: BaseException) -> str:
        """Explain a crash by the exit code in loky's message and the last line of the log."""
        code = match[1] if (match := re.search(r"\((-?\d+)\)}", str(crash))) else "unknown"
        if code == str(-signal.SIGKILL):
            return "The worker process was killed, perhaps for lack of memory."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"The worker process exited with code {code}. Its last output was {last_line!r}."

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._log_handle.close()
        self._log.close()


@contextmanager
def _spawning() -> Iterator[None]:
    """Let any process start a worker, which Ctrl-C cannot reach while it is still importing."""
    parent = multiprocessing.current_process()
    # A member of a multiprocessing.Pool may have no children, lest they be orphaned. Ours exit.
    was_daemon, parent.daemon = parent.daemon, False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        parent.daemon = was_daemon
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@cache
def _import_path(_pythonpath: str | None) -> list[str]:
    """Return the `fedpace` command's import path, so that a run finds the same modules there.

    loky would pass on the caller's, which starts with the folder of a script or a notebook.
    """
    command = [sys.executable, "-P", "-c", "import json, sys; print(json.dumps(sys.path))"]
    return list(json.loads(subprocess.check_output(command).splitlines()[-1]))


@cache
def _start_resource_trackers() -> None:
    """Start the two processes that free loky's semaphores, which they then do without a warning."""
    with patch.dict(os.environ, _SAFE_PATH, PYTHONWARNINGS="ignore"):
        for tracker in _TRACKERS:
            tracker.ensure_running()


def stop_resource_trackers() -> None:
    """Stop the resource trackers just before exiting. They would else end a moment after us."""
    # They wait for every worker, and one that a second Ctrl-C spared waits for us.
    if not multiprocessing.active_children():
        for tracker in _TRACKERS:
            tracker._stop()
