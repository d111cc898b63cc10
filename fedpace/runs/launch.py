"""Taking a run folder to its end on the runtime that it names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Protocol, runtime_checkable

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


@runtime_checkable
class Dismissing(Protocol):
    """A transport to nodes that outlast the server."""

    def dismiss(self) -> None:
        """Tell the nodes that the run has ended."""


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
    if runtime.on == "server":
        from fedpace.runtimes.grpc_server import open_transport

        return open_transport(runtime)
    if not runtime.data:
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
    try:
        run_to_end(run, transport, KerasModel)
    except Exception as error:
        # Otherwise the nodes keep trying to connect, and are there when the run resumes.
        if isinstance(transport, Dismissing) and not run.can_resume_after(error):
            transport.dismiss()
        raise


def finish(
    run: RunFolder, greeting: str | None = None, beside: AbstractContextManager[None] | None = None
) -> None:
    """Start a run's runtime and whatever runs `beside` it, and take the run to its end."""
    with run:
        connection = connect(run.record, run.path)
        if greeting:
            err.print(greeting)
        with beside or nullcontext(), connection as transport:
            train(run, transport)


@contextmanager
def _over_flower(config: Config, runtime: Runtime, folder: Path) -> Iterator[Transport]:
    from fedpace.server.flower.transport import GridTransport

    extra = [folder.resolve() / IN_RUN_FOLDER] if runtime.on == "cluster" else []
    with import_module(f"fedpace.runtimes.{runtime.on}").open_grid(config, runtime, *extra) as grid:
        yield GridTransport(grid)
