"""Real processes for tests: starting them, waiting on them, and finding any left behind."""

import os
import socket
import subprocess
import time
import uuid
from contextlib import suppress

import psutil

from tests.support.helpers import FEDPACE, TIMEOUT, record, table

MARK = "FEDPACE_TEST_MARK"


def free_port():
    """Return a port of loopback on which nothing listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    """Poll a condition until it is true, and return its value."""
    end, used = time.monotonic() + seconds, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < end, f"still not true after {seconds} s"
        # A costly condition must not take the processor from the processes that it watches.
        time.sleep(0.02 + 10 * (time.thread_time() - used))
        used = time.thread_time()
    return value


def rows_so_far(run, name):
    """Return the complete rows of a table that is being written."""
    if not (run / f"{name}.csv").exists():
        return []
    return [row for row in table(run, name) if None not in row.values()]


def wait_for_round(run, round_number):
    """Wait until a run has written that round."""
    wait_for(lambda: len(rows_so_far(run, "rounds")) >= round_number)


def timeless(run, name, also=()):
    """Return a table without the columns that differ from one run to the next."""
    rows = table(run, name)
    return [{k: v for k, v in row.items() if "seconds" not in k and k not in also} for row in rows]


class Process(subprocess.Popen):
    """A process whose output goes to a file."""

    def output(self):
        """Return what it has printed so far."""
        return self.log.read_text()

    def finish(self, code=0, seconds=TIMEOUT):
        """Wait for that exit code, check that it printed no traceback, and return its output."""
        assert self.wait(seconds) == code, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()


class Processes:
    """The processes of one test. Their descendants are found by a variable that they inherit."""

    def __init__(self, folder):
        self.folder, self.mark, self.started = folder, uuid.uuid4().hex, []

    def start(self, *command, env=None, **options):
        """Start a process. A variable that is None in `env` is unset."""
        log = self.folder / f"process-{len(self.started)}.log"
        environment = os.environ | {MARK: self.mark} | (env or {})
        with log.open("w") as file:
            process = Process(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={key: str(value) for key, value in environment.items() if value is not None},
                start_new_session=True,
                **options,
            )
        process.log = log
        self.started.append(process)
        return process

    def fedpace(self, *args, **options):
        """Start the installed command."""
        return self.start(FEDPACE, *args, **options)

    def alive(self):
        """Return the started processes and their descendants that still run."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Ray's workers overwrite their environment with a title, so they are found by descent.
        for process in self.alive():
            with suppress(psutil.Error):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        each.kill()
        for process in self.started:
            process.wait(30)
            print(f"--- {process.args}\n{process.output()[-3000:]}")


def assert_same(run, uninterrupted):
    """Check that a run is complete, with the model and tables of an uninterrupted one."""
    assert record(run)["status"] == "complete"
    assert record(run)["model_sha256"] == record(uninterrupted)["model_sha256"]
    for name in ("rounds", "ledger", "users"):
        assert timeless(run, name) == timeless(uninterrupted, name)
