"""Starting Flower: its simulation on Ray, or its stock SuperLink and SuperNodes."""

import os

import tomli_w

from benchmarks.speed.environments import program
from benchmarks.speed.handover import await_outcome, hand_over
from benchmarks.speed.processes import ProcessTree, free_port, listening
from benchmarks.speed.results import Measurement
from benchmarks.speed.trial import Trial
from fedpace.common.environment import DETERMINISM

PEERS = "benchmarks.speed.peers"

# The bundle carries no code: the apps are on the import path.
APP = {
    "publisher": "fedpace",
    "fab-include": ["pyproject.toml"],
    "components": {
        "serverapp": f"{PEERS}.flower_server:app",
        "clientapp": f"{PEERS}.flower_client:rebuilt",
    },
}


def simulate(trial: Trial, client: str) -> Measurement:
    """`client` names an app in flower_client.py."""
    with ProcessTree(trial.folder, _variables(trial)) as tree:
        driver = tree.start(program("flower"), "-m", f"{PEERS}.flower_simulation", client)
        return await_outcome(trial, tree, driver)


def deploy(trial: Trial) -> Measurement:
    port, app = free_port(), trial.folder / "app"
    address = f"127.0.0.1:{port}"
    app.mkdir()
    project = {"project": {"name": "speed", "version": "1.0.0"}, "tool": {"flwr": {"app": APP}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    connections = {"default": "speed", "speed": {"address": address, "insecure": True}}
    (trial.folder / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
    variables = _variables(trial) | {
        "FLWR_HOME": str(trial.folder),
        "PATH": f"{program('flower').parent}{os.pathsep}{os.environ['PATH']}",
    }
    local = "--insecure", "--host=127.0.0.1"
    with ProcessTree(trial.folder, variables) as tree:
        tree.start(program("flower", "flower-superlink"), *local, f"--port={port}")
        tree.watch(lambda: listening(port), seconds=120)
        for _ in trial.cohorts()[0]:
            flags = f"--port={free_port()}", f"--superlink={address}"
            tree.start(program("flower", "flower-supernode"), *local, *flags)
        submission = tree.start(program("flower", "flwr"), "run", app, "--stream")
        return await_outcome(trial, tree, submission)


def _variables(trial: Trial) -> dict[str, str]:
    """One kernel thread for each client, and oneDNN where it helps: in convolutions."""
    one_dnn = {"TF_ENABLE_ONEDNN_OPTS": str(int("cnn" in trial.workload.model))}
    return hand_over(trial) | DETERMINISM | one_dnn
