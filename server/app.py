"""The Flower ServerApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from server.loop import RoundLoop
from server.run_folder import RunFolder


def create_app(open_run: Callable[[Context], AbstractContextManager[RunFolder]]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with open_run(context) as run:
            RoundLoop(grid, run).finish()

    return app
