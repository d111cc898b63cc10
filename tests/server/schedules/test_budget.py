"""A run that ends when the fleet's time is up."""

import pytest

import fedpace
from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError
from tests.support import memory, toy
from tests.support.helpers import record, table

FLEET = [{"step_rate": 2, "jitter": 0.2}]


@pytest.mark.parametrize("name", ["fedavg", "fedbuff"])
def test_it_ends_with_the_model_of_that_moment(quick, toy_data, name):
    settings = toy.settings(toy_data, algorithm__name=name, fleet__devices=FLEET, rounds=None)
    run = quick(settings | {"stop.fleet_seconds": 20})
    rows = table(run, "rounds")
    assert sum(float(row["fleet_seconds"]) for row in rows) == pytest.approx(20, abs=1e-9)
    assert (record(run)["status"], record(run)["stopped"]) == ("complete", "time")
    last = {row["note"] for row in table(run, "ledger") if row["round"] == rows[-1]["round"]}
    assert last == {"the time was up"}
    for row in table(run, "ledger"):
        assert float(row["start_seconds"] or 0) + float(row["seconds"] or 0) <= 20
    assert not list(run.glob("user-states/*"))

    longer = table(quick(settings | {"rounds": len(rows)}), "rounds")
    assert sum(float(row["fleet_seconds"]) for row in longer) > 20
    assert longer[-2]["model_sha256"] == record(run)["model_sha256"]
    assert rows[-1]["test_accuracy"] and memory.replays_exactly(run)


@pytest.mark.parametrize("name", ["fedavg", "fedbuff"])
def test_nobody_sets_out_after_it(quick, toy_data, tmp_path, name):
    (tmp_path / "trace.csv").write_text("start,end\n8:00,17:00")
    keys = {"fleet__devices": FLEET, "fleet__trace": str(tmp_path / "trace.csv")}
    run = quick(toy.settings(toy_data, algorithm__name=name, stop__fleet_seconds=60, **keys))
    (row,) = table(run, "rounds")
    assert (row["fleet_seconds"], row["selection_seconds"], row["bytes_down"]) == (
        "60.0",
        "60.0",
        "0",
    )
    assert table(run, "ledger") == [] and memory.replays_exactly(run)
    assert fedpace.load(run).report().exists()


def test_of_work_that_was_under_way_nothing_is_known(quick, toy_data):
    devices = [{"user": "b", "step_rate": 0.1}, {"step_rate": 2}]
    run = quick(
        toy.settings(toy_data, fleet__devices=devices, train__steps=4, stop__fleet_seconds=3)
    )
    done = {row["user"]: row["steps_done"] for row in table(run, "ledger")}
    assert (done["b"], done["c"]) == ("0", "4") and memory.replays_exactly(run)


def test_a_round_that_ends_on_the_dot_counts(quick, toy_data):
    keys = {"fleet__devices": [{"step_rate": 2}], "train__steps": 4, "stop__fleet_seconds": 4}
    run = quick(toy.settings(toy_data, **keys))
    assert [row["status"] for row in table(run, "ledger")] == ["complete"] * 10
    assert record(run)["stopped"] == "time"


@pytest.mark.parametrize("name", ["fedavg", "fedbuff"])
def test_on_real_nodes(quick, toy_data, name):
    settings = toy.settings(toy_data, algorithm__name=name, rounds=None, stop__fleet_seconds=5)
    run = quick(settings, memory.devices(toy_data, 30, 10))
    assert sum(float(row["fleet_seconds"]) for row in table(run, "rounds")) == pytest.approx(5)
    assert memory.replays_exactly(run)


def test_refusals(quick, toy_data):
    with pytest.raises(InputError, match="needs a clock"):
        quick(toy.settings(toy_data, stop__fleet_seconds=5))
    with pytest.raises(InputError, match=r"needs train\.lr_decay_rounds"):
        to_config({"stop.fleet_seconds": 5, "train.lr_schedule": "cosine"})


def test_a_replay_ends_like_a_run_whose_time_ran_out_in_the_exchange_of_keys(quick, toy_data):
    fleet = {"fleet.devices": [{"step_rate": 10, "latency": 0.1}], "stop.fleet_seconds": 0.05}
    run = quick(toy.settings(toy_data, privacy__secure_aggregation=True) | fleet)
    assert memory.replays_exactly(run)
    for each in (run, run.with_name(f"{run.name}-replayed")):
        assert (record(each)["stopped"], record(each)["fleet_seconds"]) == ("time", 0.05)
