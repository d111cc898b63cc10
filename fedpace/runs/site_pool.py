"""A pool whose runs train at real sites, one after another over the same connections."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from typing_extensions import override

from fedpace.common.console import warn
from fedpace.common.errors import FedpaceError, InputError
from fedpace.common.model.backends import load_backend
from fedpace.common.model.keras_model import KerasModel
from fedpace.runs.pool import Pool, Watch
from fedpace.runs.worker import JobResult, RunJob, open_run
from fedpace.runtimes.grpc_server import ServerTransport, open_transport
from fedpace.server.run.loop import run_to_end
from fedpace.server.storage import run_record
from fedpace.server.storage.run_record import RunRecord, Runtime


class SitePool(Pool):
    """A server that listens from its first run to its last."""

    has_data = False

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._open = runtime, ExitStack()
        self._transport: ServerTransport | None = None
        self._fingerprints: set[str | None] = set()

    def __exit__(self, *error: object) -> None:
        self._open.__exit__(*error)  # type: ignore[arg-type]

    @override
    def work(
        self, jobs: Iterable[RunJob], watch: Watch = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        for job in jobs:
            watch([job])
            # A model cannot be checked beforehand, since only the sites know its inputs.
            yield job, self._run(job, job.folder) if job.folder else JobResult()

    @override
    def cancel(self) -> None:
        """Nothing runs in the background."""

    def _run(self, job: RunJob, folder: Path) -> JobResult:
        if not self._transport:
            self._transport = self._open.enter_context(open_transport(self._runtime))
            for path in folder.parent.glob(f"*/{run_record.FILE_NAME}"):
                self._compare(RunRecord.read(path.parent))
        load_backend(job.config.train.engine)
        try:
            with open_run(job.model_copy(update={"runtime": self._runtime}), folder) as run:
                run_to_end(run, self._transport, KerasModel)
        except FedpaceError as error:
            # Each of the other runs would wait as long.
            if len(self._transport.connected()) < (self._runtime.nodes or 1):
                raise
            return JobResult(error=str(error), bad_input=isinstance(error, InputError))
        self._compare(run.record)
        return JobResult()

    def _compare(self, record: RunRecord) -> None:
        if record.dataset and record.dataset.sizes_fingerprint not in self._fingerprints:
            if self._fingerprints:
                warn("The sites or their data differ between runs, so the comparison is not fair.")
            self._fingerprints.add(record.dataset.sizes_fingerprint)
