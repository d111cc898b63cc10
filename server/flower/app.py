"""The Flower ServerApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpace.common.model.backends import load_backend
from fedpace.common.model.keras_model import KerasModel
from fedpace.server.flower.transport import GridTransport
from fedpace.server.run.loop import run_to_end
from fedpace.server.storage.run_folder import RunFolder


def create_app(open_run: Callable[[Context], AbstractContextManager[RunFolder]]) -> ServerApp:
    """Return a ServerApp that takes the run of its context to the end."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with open_run(context) as run:
            # Now, while the nodes are starting too.
            load_backend(run.record.config.train.engine)
            run_to_end(run, GridTransport(grid), KerasModel)

    return app
