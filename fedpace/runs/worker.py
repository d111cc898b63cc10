"""A child process that trains one run after another: a task in, and a line of JSON out."""

import gc
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fedpace.common.config import Config
from fedpace.common.errors import FedpaceError, InputError, gist
from fedpace.common.model.backends import load_backend, withhold_keras_extras
from fedpace.common.model.global_model import BuildOptions
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.protocol.messages import EngineId
from fedpace.common.tasks.registry import metric_for
from fedpace.runs import launch
from fedpace.runs.resuming import adopt
from fedpace.runs.worker_pool import JobResult, RunJob
from fedpace.runtimes.nodes import open_dataset
from fedpace.server.local_training import personal_weights, settled
from fedpace.server.run.checks import initial_digest
from fedpace.server.storage import run_record
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    withhold_keras_extras()
    # A user's model file may print or read, and must not do it on our pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            lines.put(line)
        # The pipe closes however the parent ends, kill -9 included.
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(KeyboardInterrupt):
        while True:
            outcome = _attempt(RunJob.model_validate_json(lines.get()))
            replies.write(outcome.model_dump_json().encode() + b"\n")
            gc.collect()
    sys.stderr.flush()
    os._exit(130)


def _attempt(task: RunJob) -> JobResult:
    try:
        if not task.folder:
            load_backend(task.config.train.engine, task.config.train.device == "gpu")
            return JobResult(initial_sha256=_initial_digest(task.config))
        launch.finish(_open(task, task.folder))
    except FedpaceError as error:
        return JobResult(error=str(error), bad_input=isinstance(error, InputError))
    except Exception as error:
        return JobResult(error=gist(error))
    return JobResult()


def _initial_digest(config: Config) -> str | None:
    schema, engine = open_dataset(config.data.path).schema, EngineId(name=config.train.engine)
    blueprint = BuildOptions(config.model.name or schema.default_model, schema, config, engine)
    model = KerasModel(blueprint)
    metric_for(config.eval, schema, model.metrics)
    personal_weights(config.algorithm, model)
    settled(config, model)
    digest = initial_digest(model)
    return digest if digest == initial_digest(KerasModel(blueprint)) else None


def _open(task: RunJob, folder: Path) -> RunFolder:
    if not (task.resume and (folder / run_record.FILE_NAME).exists()):
        return RunFolder(folder, RunRecord(config=task.config, runtime=task.runtime))
    run = RunFolder(folder)
    adopt(run.record, task.config)
    run.record.runtime = task.runtime
    return run


if __name__ == "__main__":
    main()
