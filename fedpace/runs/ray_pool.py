"""A pool whose jobs run on an existing Ray cluster. Its machines need no shared folder, since each
run's folder travels as an archive."""

import io
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile

from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.environment import OFFLINE, QUIET, reuse_freed_memory
from fedpace.common.errors import RunError, summarize_error
from fedpace.common.model.backends import withhold_keras_extras
from fedpace.runs.pool import PROGRESS_SECONDS, Pool, Watch
from fedpace.runs.worker import JobResult, RunJob, execute
from fedpace.runtimes.ray_environment import connected
from fedpace.runtimes.ray_machines import check_machines

# How often Ray starts a job again after its worker or its machine has died.
RETRIES = 3
# Jobs are submitted this far ahead for each of the cluster's cores, which bounds the driver's work.
QUEUED_PER_CORE = 2


class RayPool(Pool):
    """One job at a time for each core of the cluster, or for each GPU."""

    def __init__(self, address: str) -> None:
        self._address, self._stack = address, ExitStack()
        self._pending: dict[Any, RunJob] = {}
        self._checked: set[object] = set()

    @override
    def __enter__(self) -> Self:
        self._ray = self._stack.enter_context(connected(self._address, env_vars=OFFLINE | QUIET))
        return self

    @override
    def __exit__(self, *_: object) -> None:
        with self._stack:
            self.cancel()

    @override
    def cancel(self) -> None:
        while self._pending:
            self._ray.cancel(self._pending.popitem()[0], force=True)

    @override
    def work(
        self, jobs: Iterable[RunJob], watch: Watch = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        waiting, last_able = list(jobs)[::-1], time.monotonic()
        while waiting or self._pending:
            resources = self._ray.cluster_resources()
            while waiting and len(self._pending) <= QUEUED_PER_CORE * resources.get("CPU", 0):
                self._submit(waiting.pop())
            oldest = next(iter(self._pending.values())).config
            if resources.get(needed := oldest.train.device.upper()):
                last_able = time.monotonic()
            elif time.monotonic() - last_able > oldest.nodes.wait:
                raise RunError(
                    f"No machine of the Ray cluster has offered a {needed} for nodes.wait = "
                    f"{oldest.nodes.wait:g} s. Start one, and give the same command again."
                )
            done, _ = self._ray.wait(list(self._pending), timeout=PROGRESS_SECONDS)
            watch(list(self._pending.values()))
            for reference in done:
                job = self._pending.pop(reference)
                yield job, self._result(job, reference)

    def _submit(self, job: RunJob) -> None:
        self._check_machines(job.config)
        train = job.config.train
        # Ray shares a process only among tasks with one environment, and it loads one backend.
        backend = {"env_vars": {"FEDPACE_BACKEND": f"{train.engine} {train.device}"}}
        task = self._ray.remote(
            num_gpus=int(train.device == "gpu"), max_retries=RETRIES, runtime_env=backend
        )(_execute_there)
        begun = _archive(job.folder) if job.folder and any(job.folder.glob("*")) else None
        self._pending[task.remote(job, begun)] = job

    def _check_machines(self, config: Config) -> None:
        files = config.data.path, config.model.name, config.train.objective, config.train.part
        if files not in self._checked:
            check_machines(config, include_this_one=True)
            self._checked.add(files)

    def _result(self, job: RunJob, reference: Any) -> JobResult:
        try:
            result, archive = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            return JobResult(error=f"Ray could not finish the run. {summarize_error(error)}")
        if job.folder and archive:
            _extract(archive, job.folder)
        assert isinstance(result, JobResult)
        return result


def _execute_there(job: RunJob, begun: bytes | None) -> tuple[JobResult, bytes | None]:
    """Do a job in a temporary folder, and return its result with what it left there."""
    withhold_keras_extras()
    reuse_freed_memory()
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        folder = Path(scratch, "run")
        if begun:
            _extract(begun, folder)
        result = execute(job.model_copy(update={"folder": job.folder and folder}))
        return result, _archive(folder) if any(folder.glob("*")) else None


def _archive(folder: Path) -> bytes:
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    return content.getvalue()


def _extract(archive: bytes, folder: Path) -> None:
    """Replace the folder. A crash leaves the old run, the new one or none, and never a mixture."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fedpace-", dir=folder.parent) as scratch:
        ZipFile(io.BytesIO(archive)).extractall(Path(scratch, "new"))
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(folder)
