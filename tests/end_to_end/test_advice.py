"""Advice and studies in real worker processes, and on a real Ray cluster."""

import json
import sys

import pytest

from fedpace.runtimes.ray_environment import offline_ray
from tests.fedpace.advice.test_advice import NARROW, write_data
from tests.support.helpers import command, record, table
from tests.support.processes import free_port, wait_for

WORDS = [f"{key}={value}" for key, value in NARROW.items()]
TWO_NODES = """
import os
import time
from ray.cluster_utils import Cluster
from fedpace.runtimes.ray_environment import without_dashboard
cluster = Cluster()
with without_dashboard():
    cluster.add_node(num_cpus=1, gcs_server_port={port}, no_monitor=True, include_log_monitor=False)
    os.environ["DOOMED"] = "1"
    cluster.add_node(num_cpus=1)
print("ready", flush=True)
time.sleep(600)
"""
# The first run on the second node kills that node.
FATAL = """
import os
import pathlib
import psutil
import fedpace

class Fatal(fedpace.AlgorithmPart):
    def step(self, change):
        mark = pathlib.Path(__file__).with_name("killed")
        if "DOOMED" in os.environ and not mark.exists():
            mark.touch()
            psutil.Process().parent().kill()
            os._exit(1)
        return change
"""


def outcomes(folder):
    file = folder / "advice.json"
    return json.loads(file.read_text())["outcomes"] if file.exists() else {}


def test_best_toml_trains_the_winners_model_on_keras(tmp_path):
    data, out = write_data(tmp_path / "data"), tmp_path / "advice"
    said = command("advise", data, *WORDS, "train.lr=0.5", "--seeds", 2, "--jobs", 1, "-o", out)
    assert "best so far: accuracy" in said.stderr and "Use FedAvg." in said.stdout
    command("run", out / "best.toml", "-o", tmp_path / "run")
    finalist = out / "finalists" / table(out / "finalists/tables", "runs")[0]["folder"]
    assert record(tmp_path / "run")["model_sha256"] == record(finalist)["model_sha256"]
    assert (out / "finalists/tables/results.tex").read_text().count("FedAvg") == 1


@pytest.mark.usefixtures("without_keras")
def test_kill_9_on_one_worker_and_a_lost_node_on_ray_give_the_same_advice(tmp_path, processes):
    (tmp_path / "fatal.py").write_text(FATAL)
    words = [word for word in WORDS if "algorithm.name" not in word]
    arguments = "advise", write_data(tmp_path / "data"), *words, "--seeds", 2
    arguments += (f"algorithm.name={tmp_path}/fatal.py:Fatal",)
    local, remote = tmp_path / "local", tmp_path / "remote"
    first = processes.fedpace(*arguments, "-o", local, "--jobs", 1)
    wait_for(lambda: len(outcomes(local)) > 2)
    first.kill()
    wait_for(lambda: not processes.alive(), 30)
    assert not (local / "best.toml").exists()

    address, env = f"127.0.0.1:{(port := free_port())}", offline_ray(tmp_path)
    cluster = processes.start(sys.executable, "-c", TWO_NODES.format(port=port), env=env)
    command(*arguments, "-o", local, "--jobs", 1)
    wait_for(lambda: "ready" in cluster.output() or cluster.poll() is not None)
    processes.fedpace(*arguments, "-o", remote, "--ray-address", address, env=env).finish()
    assert (tmp_path / "killed").exists()
    assert outcomes(remote) == outcomes(local)
    for name in ("best.toml", "trials.csv", "finalists/summary.csv"):
        assert (remote / name).read_text() == (local / name).read_text()
