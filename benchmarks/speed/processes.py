"""A contender's processes: starting them, following their memory, and ending all of them."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from benchmarks.speed.environments import ROOT
from fedpace.common.environment import OFFLINE, QUIET
from fedpace.runtimes.ray_environment import offline_ray

# The watcher shares the cores with what it times, so it looks seldom.
POLL_SECONDS, MEMORY_SECONDS, SCAN_SECONDS = 0.01, 0.1, 1.0
LIMIT_SECONDS = 1800


class TrialError(Exception):
    pass


class Memory(NamedTuple):
    time: float
    tree: int
    first: int
    """The bytes of the first process alone, which is a cluster's server."""
    first_peak: int
    first_cpu_seconds: float


class ProcessTree:
    def __init__(self, folder: Path, variables: dict[str, str] | None = None) -> None:
        self._folder, self._log = folder, folder / "output.log"
        # Not under `folder`, because Ray's sockets need a short path.
        self._home = tempfile.TemporaryDirectory(prefix="speed-", ignore_cleanup_errors=True)
        self._variables = {
            **{key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            **OFFLINE,
            **QUIET,
            **offline_ray(Path(self._home.name)),
            "RAY_TMPDIR": self._home.name,
            **(variables or {}),
        }
        self._started: list[subprocess.Popen[bytes]] = []
        self._members: set[psutil.Process] = set()
        self._next_scan = self._next_memory = 0.0
        self.memory: list[Memory] = []
        self.launched = time.time()

    def start(self, *command: object, **variables: str) -> subprocess.Popen[bytes]:
        with self._log.open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=self._variables | variables,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def watch(self, done: Callable[[], bool], seconds: float = LIMIT_SECONDS) -> None:
        """Follow memory until `done`. Raises if a process fails."""
        end = time.monotonic() + seconds
        while True:
            codes = [process.poll() for process in self._started]
            if any(codes):
                raise self.failure(f"The exit codes were {codes}.")
            if done():
                return
            if time.monotonic() > end:
                raise self.failure(f"It was not done after {seconds} s.")
            self._sample_memory()
            time.sleep(POLL_SECONDS)

    def peak_memory(self, until: float) -> int:
        return max(max(m.tree, m.first_peak) for m in self.memory if m.time <= until)

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self, cause: str) -> TrialError:
        return TrialError(f"{cause} Its output ends:\n{self.output()[-3000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        end = time.monotonic() + 30
        # Again and again, because one may start another just before it dies.
        while self._scan_processes() and time.monotonic() < end:
            for member in self._members:
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(0.05)
        for process in self._started:
            process.wait(30)
        self._home.cleanup()

    def _scan_processes(self) -> set[psutil.Process]:
        """Sessions catch orphans, and descent catches those that start a session of their own."""
        sessions = {process.pid for process in self._started}
        parents = {member.pid for member in self._members if member.is_running()}
        self._members = set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
                state, parent, _, session = stat.split()[:4]
                if state != "Z" and (int(session) in sessions or {pid, int(parent)} & parents):
                    self._members.add(psutil.Process(pid))
                    parents.add(pid)
        return self._members

    def _sample_memory(self) -> None:
        if (now := time.monotonic()) < self._next_memory:
            return
        self._next_memory = now + MEMORY_SECONDS
        if now >= self._next_scan:
            self._next_scan = now + SCAN_SECONDS
            self._scan_processes()
        sizes = {member.pid: _sizes(member.pid) for member in self._members}
        if first := sizes.get(self._started[0].pid):
            alive = [size for size in sizes.values() if size]
            # Libraries and shared memory count once. PSS is exact, but stalls what it measures.
            shared = max(size["VmRSS"] - size["RssAnon"] for size in alive)
            tree = shared + sum(size["RssAnon"] for size in alive)
            busy = sum(psutil.Process(self._started[0].pid).cpu_times()[:2])
            self.memory.append(Memory(time.time(), tree, first["VmRSS"], first["VmHWM"], busy))


def _sizes(pid: int) -> dict[str, int]:
    """Empty for a process that has ended."""
    with suppress(OSError):
        lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return {line[0][:-1]: 1024 * int(line[1]) for line in lines if line[-1:] == ["kB"]}
    return {}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0
