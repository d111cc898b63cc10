"""FedBuff on real processes."""

from collections import Counter

import pytest

from fedpace.server.storage import checkpoint
from tests.support import memory, toy
from tests.support.helpers import record, table
from tests.support.processes import timeless, wait_for, wait_for_round

pytestmark = pytest.mark.usefixtures("without_keras")


def killed_and_resumed(processes, run, *arguments):
    """Kill and resume a run on two nodes, and return the pending trips of its checkpoint."""
    first = processes.fedpace("run", *arguments, "--on", "cluster", "--nodes", 2, "-o", run)
    wait_for_round(run, 10)
    first.kill()
    wait_for(lambda: not processes.alive(), 30)
    assert record(run)["status"] == "running"
    pending = checkpoint.read(run / "checkpoint.npz").pending
    processes.fedpace("resume", run).finish()
    return pending


def test_real_nodes_survive_kill_9_and_replay(processes, toy_data, tmp_path):
    run, keys = tmp_path / "run", {"algorithm__name": "fedbuff", "train__clients_per_round": 2}
    words = toy.words(toy_data, rounds=150, train__steps=10, selection__name="oort", **keys)
    assert killed_and_resumed(processes, run, *words, "--slow-nodes", 1, "--step-rate", 50)
    trips = Counter(row["node"] for row in table(run, "ledger"))
    assert trips.total() == 300 and 0 < 2 * trips["slow-1"] < trips["node-1"]
    assert memory.replays_exactly(run)


def test_a_modelled_run_is_that_of_one_uninterrupted_process(processes, toy_data, quick, tmp_path):
    run, settings = tmp_path / "run", toy.settings(toy_data, rounds=60) | toy.hurried()
    assert killed_and_resumed(processes, run, *(f"{k}={v}" for k, v in settings.items()))
    uninterrupted = quick(settings)
    assert timeless(run, "rounds") == timeless(uninterrupted, "rounds")
    assert [r | {"node": ""} for r in table(run, "ledger")] == [
        row | {"node": ""} for row in table(uninterrupted, "ledger")
    ]
