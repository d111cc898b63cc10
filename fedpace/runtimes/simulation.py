"""The simulation runtime: Flower's simulation on Ray, as a Grid."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpace.client.app import create_app
from fedpace.client.node import Node
from fedpace.common.config import Config
from fedpace.common.environment import DETERMINISM, OFFLINE, QUIET
from fedpace.common.errors import InputError, RunError, summarize_error
from fedpace.common.model.backends import load_backend, withhold_keras_extras
from fedpace.runtimes.nodes import make_node
from fedpace.runtimes.ray_environment import connected
from fedpace.runtimes.ray_machines import check_machines
from fedpace.server.storage.run_record import Runtime

STOP_SECONDS = 15


@contextmanager
def open_grid(config: Config, runtime: Runtime) -> Iterator[Grid]:
    """Start Ray and Flower's simulation, and yield the simulation's grid."""
    if config.train.engine == "jax":
        raise InputError(
            "Flower's simulation loads TensorFlow in its workers, so it cannot run "
            "train.engine=jax. Use --on local or --on cluster."
        )
    load_backend(config.train.engine)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    # A cluster's machines may lack fedpace, which `check_machines` can explain and Ray cannot.
    setup = {} if runtime.ray_address else {"worker_process_setup_hook": _load_tensorflow}
    with connected(runtime.ray_address, env_vars=DETERMINISM | OFFLINE | QUIET, **setup):
        from flwr.simulation import run_simulation

        if runtime.ray_address:
            check_machines(config, include_this_one=True)
        # Flower runs a ServerApp on a side thread, which Ctrl-C never reaches. So this one only
        # passes its grid to the main thread.
        app, shared_grid, finished = ServerApp(), Future[Grid](), threading.Event()

        @app.main()
        def share_grid(grid: Grid, _: Context) -> None:
            shared_grid.set_result(grid)
            finished.wait()

        simulation = ThreadPoolExecutor(1).submit(
            run_simulation,
            app,
            create_app(partial(_simulated_node, config)),
            runtime.nodes or 1,
            backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}},
        )
        try:
            either: list[Future[Any]] = [shared_grid, simulation]
            wait(either, config.nodes.wait, FIRST_COMPLETED)
            if not shared_grid.done():
                cause = simulation.exception() if simulation.done() else None
                raise RunError(
                    f"The simulation did not start. {summarize_error(cause) if cause else ''}"
                )
            yield shared_grid.result()
        finally:
            finished.set()
            wait([simulation], STOP_SECONDS)


def _load_tensorflow() -> None:
    """Load TensorFlow in a worker before Flower does, which would take twice as long."""
    withhold_keras_extras()
    load_backend("tensorflow")


def _simulated_node(config: Config, context: Context) -> Node:
    name, train = f"node-{int(context.node_config['partition-id']) + 1}", config.train
    return make_node(name, config.data.path, config.model.name, train.objective, train.part)
