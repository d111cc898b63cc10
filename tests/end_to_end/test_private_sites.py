"""Privacy on real nodes, whose processes are killed in mid-run."""

import json

import pytest

from tests.support import toy
from tests.support.helpers import command, record, table
from tests.support.processes import free_port, timeless, wait_for_round


def federation(processes, data, folder, settings):
    """Return functions that start the server, and a node by its name."""
    address = f"127.0.0.1:{free_port()}"

    def server(nodes):
        words = [f"{key}={value}" for key, value in settings.items()]
        return processes.fedpace(
            "server", *words, "--nodes", nodes, "--listen", address, "-o", folder / "run"
        )

    def node(name):
        flags = "--name", name, "--state", folder / name, "--step-rate", 100
        return processes.fedpace("client", "--server", address, "--data", data, *flags)

    return server, node


@pytest.mark.usefixtures("without_keras")
def test_personal_models_stay_on_the_nodes_and_both_sides_may_be_killed(
    processes, quick, toy_data, tmp_path
):
    settings = toy.settings(
        toy_data, rounds=12, algorithm__name="ditto", train__clients_per_round=2
    )
    settings |= {"privacy.mechanism": "blt", "privacy.clip": "auto", "privacy.epsilon": 9}
    settings |= {"privacy.noise": "seeded", "train.steps": 5}
    (server, node), run = federation(processes, toy_data, tmp_path, settings), tmp_path / "run"
    first, _, victim = server(2), node("a"), node("b")
    wait_for_round(run, 4)
    first.kill()
    victim.kill()
    first.wait()
    assert record(run)["status"] == "running"
    node("b")
    assert "are on the nodes" in processes.fedpace("resume", run).finish()
    assert timeless(run, "rounds") == timeless(quick(settings), "rounds")
    assert not list(run.glob("user-states/*"))
    assert all(list((tmp_path / name).rglob("*.npz")) for name in "ab")


def test_a_site_trains_with_dp_sgd_and_predicts_with_its_own_layers(
    processes, toy_data, tmp_path, monkeypatch
):
    settings = toy.settings(toy_data, model__name="mlp", algorithm__name="fedper", train__steps=2)
    settings |= {"privacy.unit": "sample", "privacy.clip": 1, "privacy.epsilon": 3}
    settings |= {"privacy.secure_aggregation": True}
    (server, node), run = federation(processes, toy_data, tmp_path, settings), tmp_path / "run"
    node("site")
    assert "adding or removing one training sample" in server(1).finish()
    accounts = [json.loads(file.read_text()) for file in (tmp_path / "site").rglob("account.json")]
    assert [account["steps"] for account in accounts] == [6] * 5
    assert 2.9 < json.loads((run / "public/guarantee.json").read_text())["epsilon"] <= 3

    words = "predict", run, toy_data, "-o", tmp_path / "predicted.csv"
    assert "stayed on its node" in command(*words, code=2).stderr
    monkeypatch.setenv("FEDPACE_STATE", str(tmp_path / "site"))
    command(*words)
    labels = [str(label) for user in sorted(toy.USERS) for label in toy.USERS[user][1][1]]
    hits = [
        row["prediction"] == y for row, y in zip(table(tmp_path, "predicted"), labels, strict=True)
    ]
    assert sum(hits) / len(hits) == float(table(run, "rounds")[-1]["personal_accuracy"])
