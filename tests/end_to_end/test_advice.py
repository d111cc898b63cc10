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


def test_advice_survives_kill_9_and_is_the_same_on_any_number_of_workers(tmp_path, processes):
    arguments = "advise", write_data(tmp_path / "data"), *WORDS, "--seeds", 2
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    first = processes.fedpace(*arguments, "-o", killed, "--jobs", 1)
    wait_for(lambda: len(outcomes(killed)) > 2)
    first.kill()
    wait_for(lambda: not processes.alive(), 30)
    assert not (killed / "best.toml").exists()
    said = command(*arguments, "-o", killed, "--jobs", 1)
    assert (
        said.stdout.replace("killed", "whole")
        == command(*arguments, "-o", whole, "--jobs", 2).stdout
    )
    assert outcomes(killed) == outcomes(whole)
    assert "best so far: accuracy" in said.stderr
    command("run", whole / "best.toml", "-o", tmp_path / "run")
    finalist = whole / "finalists" / table(whole / "finalists/tables", "runs")[0]["folder"]
    assert record(tmp_path / "run")["model_sha256"] == record(finalist)["model_sha256"]


@pytest.mark.usefixtures("without_keras")
def test_a_ray_cluster_that_loses_a_node_gives_the_local_results(tmp_path, processes):
    (tmp_path / "fatal.py").write_text(FATAL)
    address, env = f"127.0.0.1:{(port := free_port())}", offline_ray(tmp_path)
    cluster = processes.start(sys.executable, "-c", TWO_NODES.format(port=port), env=env)
    wait_for(lambda: "ready" in cluster.output() or cluster.poll() is not None)
    words = [word for word in WORDS if "algorithm.name" not in word]
    arguments = "advise", write_data(tmp_path / "data"), *words, "--seeds", 2
    arguments += (f"algorithm.name={tmp_path}/fatal.py:Fatal",)
    there = processes.fedpace(*arguments, "-o", tmp_path / "ray", "--ray-address", address, env=env)
    command(*arguments, "-o", tmp_path / "local", "--jobs", 1)
    there.finish()
    assert (tmp_path / "killed").exists()
    assert outcomes(tmp_path / "ray") == outcomes(tmp_path / "local") != {}
    ours, theirs = (table(tmp_path / name / "finalists", "summary") for name in ("local", "ray"))
    assert ours == theirs
