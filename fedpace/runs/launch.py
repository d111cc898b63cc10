"""Taking a run folder to its end on the runtime that it names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module

from flwr.serverapp import Grid

from common.config import Config
from common.console import err
from common.model.identity import ModelId, check_kind
from common.tasks.choice import metric_for
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.mailbox import empty_context
from fedpace.runtimes.nodes import open_dataset
from server.algorithms.chain import parts_for
from server.flower.app import create_app
from server.storage.run_folder import RunFolder
from server.storage.run_record import Runtime


def open_grid(config: Config, runtime: Runtime) -> AbstractContextManager[Grid]:
    if config.model.name:
        ModelId.of(config.model.name)
    parts_for(config)
    if runtime.on == "server":
        return _await_nodes(runtime)
    # The nodes would find these mistakes too, but only once they have all started.
    schema = open_dataset(config.data.path).schema
    check_kind(config.model.name or schema.default_model, schema)
    metric_for(config.eval.metric, schema)
    module = import_module(f"fedpace.runtimes.{runtime.on}")
    grid: AbstractContextManager[Grid] = module.open_grid(config, runtime)
    return grid


def play(run: RunFolder, grid: Grid) -> None:
    create_app(lambda _: nullcontext(run))(grid, empty_context())


def finish(run: RunFolder) -> None:
    with run, open_grid(run.record.config, run.record.runtime) as grid:
        play(run, grid)


@contextmanager
def _await_nodes(runtime: Runtime) -> Iterator[Grid]:
    from fedpace.runtimes.grpc_server import listen

    assert runtime.listen
    with listen(runtime.listen, Credentials.read(runtime.credentials, with_key=True)) as grid:
        err.print(f"Listening on {grid.address} for {runtime.nodes} node(s).")
        yield grid
