"""Taking a run folder to its end on the runtime that it names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path

from fedpace.common.config import Config
from fedpace.common.console import err
from fedpace.common.model.backends import check_installed, load_backend
from fedpace.common.model.global_model import weights_file
from fedpace.common.model.identity import ModelId, check_kind
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.node_folder import IN_RUN_FOLDER
from fedpace.common.objective import CUSTOM_OBJECTIVE
from fedpace.common.tasks.registry import check_metric
from fedpace.runtimes import local
from fedpace.runtimes.nodes import open_dataset
from fedpace.server import assembly
from fedpace.server.nodes.transport import Transport
from fedpace.server.run.loop import run_to_end
from fedpace.server.storage.events import check_available
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime


def connect(record: RunRecord, folder: Path) -> AbstractContextManager[Transport]:
    """Check at once what can be checked quickly, and return the run's transport. Nothing starts
    until the `with`."""
    config, runtime = record.config, record.runtime
    if config.model.name:
        ModelId.of(config.model.name)
    CUSTOM_OBJECTIVE.digest(config.train.objective)
    if config.model.weights:
        weights_file(config.model.weights)
    check_available(config)
    check_installed(config.train.engine)
    assembly.load(config, is_replay=bool(record.replay_of))
    if runtime.on != "server":
        # The nodes would find these mistakes too, but only once they have all started.
        schema = open_dataset(config.data.path).schema
        check_kind(config.model.name or schema.default_model, schema)
        check_metric(config.eval.metric, schema)
    if runtime.on == "local":
        return local.open_transport(config, runtime)
    return _over_flower(config, runtime, folder)


def train(run: RunFolder, transport: Transport) -> None:
    """Take a run to its end over a transport that is open."""
    # Now, while the nodes are starting too.
    load_backend(run.record.config.train.engine)
    run_to_end(run, transport, KerasModel)


def finish(run: RunFolder, greeting: str | None = None) -> None:
    """Start a run's runtime, and take the run to its end."""
    with run:
        connection = connect(run.record, run.path)
        if greeting:
            err.print(greeting)
        with connection as transport:
            train(run, transport)


@contextmanager
def _over_flower(config: Config, runtime: Runtime, folder: Path) -> Iterator[Transport]:
    from fedpace.server.flower.transport import GridTransport

    module = "grpc_server" if runtime.on == "server" else runtime.on
    extra = [folder.resolve() / IN_RUN_FOLDER] if runtime.on == "cluster" else []
    with import_module(f"fedpace.runtimes.{module}").open_grid(config, runtime, *extra) as grid:
        yield GridTransport(grid)
