"""`--on cluster`: real processes over gRPC."""

import signal
import time

import pytest

from tests.support import memory, toy
from tests.support.helpers import ROOT, command, fedpace, record, table
from tests.support.processes import free_port, wait_for, wait_for_round


def test_real_stragglers_on_real_femnist_replay(processes, femnist, tmp_path):
    run = tmp_path / "run"
    words = f"data.path={femnist} model.name=cnn algorithm.name=fedprox rounds=3 train.batch_size=5"
    words += " train.clients_per_round=4 train.lr=0.02 stragglers.deadline=0.6"
    flags = "--on cluster --nodes 1 --slow-nodes 1 --step-rate 10"
    processes.fedpace("run", *words.split(), *flags.split(), "-o", run).finish()
    ledger = table(run, "ledger")
    assert [int(row["round"]) for row in ledger] == sorted([*range(1, 4)] * 4)
    slow = [row for row in ledger if row["node"] == "slow-1"]
    assert slow and all(row["status"] == "partial" for row in slow)
    assert all(0 < int(row["steps_done"]) <= 6 < int(row["steps_planned"]) for row in slow)
    assert all(float(row["seconds"]) >= 0.59 for row in slow)
    assert all(float(row["fleet_seconds"]) > 0 for row in table(run, "rounds"))
    assert record(run)["model_sha256"] in command("replay", run).stdout


@pytest.mark.usefixtures("without_keras")
def test_a_cluster_with_real_stragglers_survives_kill_9(processes, toy_data, tmp_path):
    run = tmp_path / "run"
    keys = {"algorithm__name": "scaffold", "train__steps": 30, "stragglers__deadline": 0.2}
    flags = ["--on", "cluster", "--nodes", "2", "--slow-nodes", "1", "--step-rate", "50"]
    first = processes.fedpace("run", *toy.words(toy_data, rounds=8, **keys), *flags, "-o", run)
    wait_for_round(run, 2)
    first.kill()
    wait_for(lambda: not processes.alive(), 30)
    assert record(run)["status"] == "running"

    processes.fedpace("resume", run).finish()
    ledger = table(run, "ledger")
    assert [int(row["round"]) for row in ledger] == sorted([*range(1, 9)] * 5)
    assert {row["status"] for row in ledger if row["node"] == "slow-1"} == {"partial"}
    # No user is served by both nodes, before or after the crash.
    assert len({(row["user"], row["node"]) for row in ledger}) == 5
    assert memory.replays_exactly(run)


@pytest.mark.usefixtures("without_keras")
def test_ctrl_c_ends_every_process(processes, toy_data, tmp_path):
    run, words = tmp_path / "run", toy.words(toy_data, rounds=10**6)
    server = processes.fedpace("run", *words, "--on", "cluster", "--nodes", 1, "-o", run)
    wait_for_round(run, 3)
    (node,) = (process for process in processes.alive() if process.pid != server.pid)
    node.suspend()
    server.send_signal(signal.SIGINT)
    assert "fedpace resume" in server.finish(130)
    assert record(run)["status"] == "interrupted"
    assert processes.alive() == []


@pytest.mark.usefixtures("without_keras")
def test_a_cluster_whose_nodes_all_die_fails(processes, toy_data, tmp_path):
    run, words = tmp_path / "run", toy.words(toy_data, rounds=10**6, nodes__wait=10**6)
    server = processes.fedpace("run", *words, "--on", "cluster", "--nodes", 1, "-o", run)
    wait_for_round(run, 3)
    next(process for process in processes.alive() if process.pid != server.pid).kill()
    assert "1 of 1 nodes are gone" in server.finish(1)
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}
    assert record(run)["rounds_done"] == len(table(run, "rounds"))


@pytest.mark.usefixtures("without_keras")
def test_an_enforced_fleet_is_calibrated_and_replayed(quick, toy_data, tmp_path):
    fleet, run = tmp_path / "fleet.csv", tmp_path / "run"
    fleet.write_text("name,user,step_rate,latency\nslow,b,50,0.1\nquick,,1000,0\n")
    settings = {"train__steps": 40, "stragglers__deadline": 0.4, "algorithm__name": "fednova"}
    words = toy.words(toy_data, fleet__file=fleet, fleet__clock="real", **settings)
    fedpace("run", *words, "--on", "cluster", "--nodes", 2, "-o", run)
    slow = [row for row in table(run, "ledger") if row["user"] == "b"]
    assert {row["status"] for row in slow} == {"partial"}
    # A busy machine can only make these slower.
    assert all(int(row["steps_done"]) <= 20 for row in slow)
    assert all(float(row["transfer_seconds"]) >= 0.19 for row in slow)
    assert memory.replays_exactly(run)

    fitted = tmp_path / "fitted.csv"
    command("calibrate", run, "-o", fitted)
    assert "exists" in command("calibrate", run, "-o", fitted, code=2).stderr
    predicted = quick(toy.settings(toy_data, fleet__file=str(fitted), **settings))
    (device,) = (d for d in record(predicted)["config"]["fleet"]["devices"] if d["user"] == "b")
    rates = [int(row["steps_done"]) / float(row["seconds"]) for row in slow]
    assert min(rates) - 0.01 <= device["step_rate"] <= max(rates) + 0.01
    trip = sum(float(row["transfer_seconds"]) for row in slow) / 3
    assert device["latency"] == pytest.approx(trip / 2, rel=1e-3)
    assert "no times" in command("calibrate", predicted, "-o", tmp_path / "x", code=2).stderr


@pytest.mark.usefixtures("without_keras")
def test_a_secure_sum_outlives_a_node_killed_in_mid_round(processes, femnist, tmp_path):
    run = tmp_path / "run"
    words = f"data.path={femnist} model.name=softmax algorithm.name=fedprox rounds=4 train.steps=30"
    words += " stragglers.deadline=0.4 privacy.secure_aggregation=true"
    flags = "--on cluster --nodes 3 --slow-nodes 2 --step-rate 20"
    server = processes.fedpace("run", *words.split(), *flags.split(), "-o", run)
    (victim,) = wait_for(lambda: [p for p in processes.alive() if "slow-2" in p.cmdline()])
    wait_for_round(run, 1)
    # Its users train for over a second, after they have shared their secrets.
    time.sleep(0.5)
    victim.kill()
    server.finish()
    ledger = table(run, "ledger")
    assert {row["status"] for row in ledger if row["node"] == "slow-1"} == {"partial"}
    assert {row["status"] for row in ledger if row["node"] == "node-1"} == {"complete"}
    assert {row["status"] for row in ledger[-10:] if row["node"] == "slow-2"} == {"lost"}
    assert len({row["model_sha256"] for row in table(run, "rounds")}) == 4
    assert record(run)["model_sha256"] in processes.fedpace("replay", run).finish()


@pytest.mark.usefixtures("without_keras")
def test_a_packed_dataset_gives_the_bytes_of_one_process(processes, quick, many_users, tmp_path):
    keys = {"fleet__name": "phones", "fleet__trace": "generated-day-night", "eval__users": 50}
    keys |= {"algorithm__name": "fedbuff", "selection__name": "oort"}
    flags = "--on", "cluster", "--nodes", 2, "-o", (run := tmp_path / "run")
    cluster = processes.fedpace("run", *toy.words(many_users, **keys), *flags)
    local = quick(toy.settings(many_users, **keys))
    cluster.finish()
    assert record(run)["model_sha256"] == record(local)["model_sha256"]
    assert table(run, "rounds")[-1]["test_loss"] == table(local, "rounds")[-1]["test_loss"]
    assert [node["users"] for node in record(run)["nodes"]] == [5050, 5050]
    command("report", run)
    assert "10,100 users" in (run / "report.html").read_text()


def test_a_narrow_node_finds_its_deadline_and_replays(processes, toy_data, tmp_path):
    model, address = f"{ROOT / 'tests/fixtures/wide_models.py'}:hidden", f"127.0.0.1:{free_port()}"
    words = toy.words(
        toy_data, model__name=model, algorithm__name="heterofl", stragglers__deadline="auto"
    )
    run = tmp_path / "run"
    server = processes.fedpace("server", *words, "--listen", address, "--nodes", 1, "-o", run)
    flags = "--server", address, "--data", toy_data, "--model", model
    processes.fedpace("client", *flags, "--width", "1/4", "--step-rate", 20)
    assert "accuracy at width 0.25" in server.finish()
    ledger = table(run, "ledger")
    assert {row["width"] for row in ledger} == {"0.25"}
    assert [bool(row["deadline"]) for row in ledger] == [False] * 5 + [True] * 10
    assert record(run)["model_sha256"] in command("replay", run).stdout
