"""The code that runs inside a worker process, with the jobs it takes and the results it returns."""

import gc
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from pydantic import BaseModel

from fedpace.common.config import Config
from fedpace.common.environment import reuse_freed_memory
from fedpace.common.errors import FedpaceError, InputError, summarize_error
from fedpace.common.model.backends import load_backend, withhold_keras_extras
from fedpace.common.model.global_model import BuildOptions
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.protocol.messages import EngineId
from fedpace.common.tasks.registry import metric_for
from fedpace.runs import launch
from fedpace.runtimes.nodes import open_dataset
from fedpace.server.local_training import check_batch_size, personal_weights, settled
from fedpace.server.run.checks import initial_digest
from fedpace.server.run.resuming import adopt
from fedpace.server.storage import run_record
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime


class RunJob(BaseModel):
    """A run to train in `folder`, or, without a folder, a model to build and check."""

    config: Config
    folder: Path | None = None
    runtime: Runtime = Runtime()
    resume: bool = False


class JobResult(BaseModel):
    """How a `RunJob` ended."""

    error: str | None = None
    bad_input: bool = False
    """Whether the error is an `InputError`."""
    initial_sha256: str | None = None
    """The digest of a built model's initial weights, or None if they differ from build to build."""


def initialize(parent_pid: int, log: Connection, import_path: list[str]) -> None:
    """Detach this process from the terminal, and make it exit when its parent does."""
    # The terminal's signals then reach only the parent, which stops each worker with SIGTERM.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for output in (1, 2):
        os.dup2(log.fileno(), output)
    sys.path[:] = import_path
    withhold_keras_extras()
    reuse_freed_memory()
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    # loky's workers would wait forever for a parent that was killed.
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


def execute(job: RunJob) -> JobResult:
    """Do a job, and return any failure as a message."""
    gc.collect()
    try:
        if not job.folder:
            return JobResult(initial_sha256=_check_model(job.config))
        launch.finish(open_run(job, job.folder))
    except FedpaceError as error:
        return JobResult(error=str(error), bad_input=isinstance(error, InputError))
    except KeyboardInterrupt:
        return JobResult(error="The worker process was interrupted by a signal.")
    # loky would raise a model's SystemExit in the parent, and so end a whole study.
    except (Exception, SystemExit) as error:
        return JobResult(error=summarize_error(error))
    return JobResult()


def _check_model(config: Config) -> str | None:
    """Check the model against the config, and return its initial weights' digest if repeatable."""
    load_backend(config.train.engine, config.train.device == "gpu")
    schema, engine = open_dataset(config.data.path).schema, EngineId(name=config.train.engine)
    options = BuildOptions(config.model.name or schema.default_model, schema, config, engine)
    model = KerasModel(options)
    metric_for(config.eval, schema, model.metrics)
    personal_weights(config.algorithm, model)
    check_batch_size(settled(config, model), model)
    digest = initial_digest(model)
    return digest if digest == initial_digest(KerasModel(options)) else None


def open_run(job: RunJob, folder: Path) -> RunFolder:
    """Return a job's run folder, new or to be resumed."""
    if not (job.resume and (folder / run_record.FILE_NAME).exists()):
        return RunFolder(folder, RunRecord(config=job.config, runtime=job.runtime))
    run = RunFolder(folder)
    adopt(run.record, job.config)
    run.record.runtime = job.runtime
    return run
