"""The ServerApp and the ClientApp for `flwr run`, configured by its run config and node config."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from flwr.app import Context

from fedpace.client.app import create_app as create_client_app
from fedpace.client.node import Node
from fedpace.client.site import Site
from fedpace.common.config import Config, settings
from fedpace.common.config.submodel import parse_width
from fedpace.common.environment import DETERMINISM
from fedpace.common.errors import RunError
from fedpace.common.model.backends import withhold_keras_extras
from fedpace.common.node_folder import default_root
from fedpace.runtimes.nodes import make_node
from fedpace.runtimes.ray_environment import without_dashboard
from fedpace.runtimes.ray_machines import check_machines
from fedpace.server.flower.app import create_app as create_server_app
from fedpace.server.run.resuming import adopt, with_changes
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime

# SuperNodes start a process for each message, and simulated nodes queue for an actor.
GRACE_SECONDS = 120

_PROGRAM = Path(sys.argv[0]).name
_SIMULATES = _PROGRAM == "flwr-simulation"
_until_exit = ExitStack()

if _PROGRAM in ("flwr-clientapp", "flwr-serverapp"):
    withhold_keras_extras()

if _SIMULATES:
    # Flower loads the apps just before it starts Ray, whose actors inherit this environment.
    os.environ.update(DETERMINISM)
    if "RAY_ADDRESS" not in os.environ:
        _until_exit.enter_context(without_dashboard())


def _path(value: object) -> Path:
    """Return a path with `~` expanded, which no shell does inside a quoted list of settings."""
    return Path(str(value)).expanduser()


def _settings(context: Context) -> settings.Settings:
    """Return the config file's settings, overridden by the non-empty keys of the run config."""
    given = {key: value for key, value in context.run_config.items() if value != ""}
    keys = {key: value for key, value in given.items() if key in settings.KEYS}
    base = settings.from_file(_path(given["config"])) if "config" in given else {}
    return settings.override(base, settings.anchor_paths(keys, Path.cwd()))


def _open_run(context: Context) -> RunFolder:
    folder = _path(context.run_config["out"]).resolve()
    if context.run_config.get("resume"):
        run = RunFolder(folder)
        adopt(run.record, with_changes(run.record, _settings(context)))
        _check_ray_cluster(run.record.config)
        return run
    config = settings.to_config({"stragglers.grace": GRACE_SECONDS} | _settings(context))
    _check_ray_cluster(config)
    runtime = Runtime(on="flower", nodes=int(context.run_config.get("num-nodes", 0)) or None)
    return RunFolder(folder, RunRecord(config=config, runtime=runtime))


def _check_ray_cluster(config: Config) -> None:
    if not (_SIMULATES and os.environ.get("RAY_ADDRESS")):
        return
    import ray

    # Flower connects on another thread.
    deadline = time.monotonic() + config.nodes.wait
    while not ray.is_initialized():
        if time.monotonic() > deadline:
            raise RunError(f"No Ray cluster answers at {os.environ['RAY_ADDRESS']}.")
        time.sleep(0.1)
    check_machines(config, include_this_one=False)


def _node(context: Context) -> Node:
    given = context.node_config
    # A simulated node has no operator but the one who submits the run.
    simulated = "flwr-clientapp" not in _PROGRAM
    run = _settings(context) if simulated else {}
    data, model = given.get("data", run.get("data.path")), given.get("model", run.get("model.name"))
    objective = given.get("objective", run.get("train.objective"))
    part = given.get("part", run.get("train.part"))
    root = _path(given["state"]) if "state" in given else default_root()
    return make_node(
        str(given.get("name", f"node-{given.get('partition-id', context.node_id)}")),
        str(_path(data)) if data else None,
        str(_path(model)) if model else None,
        str(_path(objective)) if objective else None,
        str(_path(part)) if part else None,
        step_rate=float(given.get("step-rate", 0)) or None,
        width=parse_width(given["width"], "width") if "width" in given else None,
        policy=_path(given["policy"]) if "policy" in given else None,
        site=None if simulated else Site(root, bool(given.get("reset-lost-state"))),
    )


server_app = create_server_app(_open_run)
client_app = create_client_app(_node)
