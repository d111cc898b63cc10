"""The virtual clock, against sums done by hand."""

from collections import Counter

import numpy as np
import pytest

from fedpace.common.config.settings import from_file, to_config
from fedpace.common.errors import InputError
from tests.support import memory, toy
from tests.support.helpers import examples, record, table

# The model has 60 bytes, which take 1 s at this speed.
MBPS = 480e-6
SLOW = {"name": "slow", "user": "b", "step_rate": 2, "latency": 0.25}
SLOW |= {"down_mbps": MBPS, "up_mbps": MBPS / 2}
FLEET = [SLOW, {"name": "quick", "step_rate": 100}]


@pytest.fixture
def on_fleet(quick, toy_data):
    def run(devices=FLEET, **changes):
        settings = {"fleet__devices": devices, "train__steps": 10} | changes
        return quick(toy.settings(toy_data, **settings))

    return run


@pytest.mark.parametrize(
    ("changes", "status", "steps", "seconds"),
    [
        ({}, "complete", 10, 0.5 + 1 + 5 + 2),
        ({"stragglers__deadline": 1.6, "algorithm__name": "fedprox"}, "partial", 3, 3.1 + 2),
        ({"stragglers__deadline": 1.6}, "dropped", 3, 3.1),
        ({"stragglers__deadline": 0.4, "algorithm__name": "fedprox"}, "dropped", 0, 1.9),
        ({"compression__method": "float16"}, "complete", 10, 0.5 + 1 + 5 + 1),
        ({"algorithm__name": "scaffold"}, "complete", 10, 0.5 + 2 + 5 + 2),
        ({"fleet__over_selection": 0.25, "train__clients_per_round": 4}, "late", 10, 0.1),
    ],
)
def test_the_clock(on_fleet, changes, status, steps, seconds):
    run = on_fleet(**changes)
    done = Counter(
        (r["user"] == "b", r["status"], int(r["steps_done"])) for r in table(run, "ledger")
    )
    assert done == {(True, status, steps): 3, (False, "complete", 10): 12}
    rounds = [float(row["fleet_seconds"]) for row in table(run, "rounds")]
    assert rounds == pytest.approx([seconds] * 3)
    assert [row["user"] for row in table(run, "users") if row["slow"] == "True"] == ["b"]


def test_a_fleet_without_a_deadline_changes_no_weight(on_fleet, quick, toy_data):
    plain = quick(toy.settings(toy_data, train__steps=10))
    assert record(on_fleet())["model_sha256"] == record(plain)["model_sha256"]


def test_jitter_availability_and_dropout_have_their_rates(on_fleet):
    device = {"step_rate": 10, "jitter": 0.5, "availability": 0.6, "dropout": 0.2}
    ledger = table(on_fleet([device], rounds=150, train__steps=1, eval__every=150), "ledger")
    assert len(ledger) / (150 * 5) == pytest.approx(0.6, abs=0.06)
    assert np.mean([row["status"] == "lost" for row in ledger]) == pytest.approx(0.2, abs=0.06)
    logs = np.log([float(row["seconds"]) for row in ledger if row["status"] == "complete"])
    assert (logs.mean(), logs.std()) == pytest.approx((np.log(0.1), 0.5), abs=0.08)


@pytest.mark.parametrize("deadline", [30, None])
def test_a_device_that_drops_out_is_awaited_until_the_deadline(on_fleet, deadline):
    devices = [{"user": "b", "step_rate": 1, "dropout": 1}, {"step_rate": 10**6}]
    run = on_fleet(devices, stragglers__deadline=deadline)
    vanished = [float(row["seconds"]) for row in table(run, "ledger") if row["status"] == "lost"]
    assert len(vanished) == 3 and max(vanished) < 10
    awaited = [deadline] * 3 if deadline else vanished
    assert [float(row["fleet_seconds"]) for row in table(run, "rounds")] == awaited


def test_slow_devices_go_to_the_users_with_their_classes(on_fleet):
    devices = [{"step_rate": 9, "share": 2}, {"name": "slow", "step_rate": 1, "classes": "1"}]
    shares = {u: np.mean(s[0][1] == 1) if len(s[0][1]) else 0 for u, s in toy.USERS.items()}
    users = table(on_fleet(devices, rounds=1), "users")
    slow = [row["user"].removeprefix("'") for row in users if row["device"] == "slow"]
    assert sorted(shares[user] for user in slow) == sorted(shares.values())[-2:]


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ([{"step_rate": 1, "user": "nobody"}], "not in the data"),
        ([SLOW], "no device for the user"),
        ([SLOW, SLOW], "2 devices"),
        ([{"step_rate": 1, "classes": "2-3"}], "classes 0 to 2"),
        ([{"step_rate": 1, "latancy": 1}], "latency"),
        ([{"name": "a"}], "step_rate is missing"),
    ],
)
def test_a_fleet_that_does_not_fit_is_refused(on_fleet, devices, cause):
    with pytest.raises(InputError, match=cause):
        on_fleet(devices)


def test_the_manuals_fleet(quick, tmp_path):
    (tmp_path / "fleet.toml").write_text(examples("how-to/fleets.md", "toml")[0])
    users = table(quick(from_file(tmp_path / "fleet.toml") | {"rounds": 1}), "users")
    assert Counter(row["device"] for row in users) == {"phone": 21, "old phone": 9}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fleet.over_selection": 0.5}, "needs a fleet"),
        ({"algorithm.beta2": 0.5}, "does nothing"),
        ({"compression.share": 0.5}, "does nothing"),
        ({"algorithm.aggregate": "median", "algorithm.weighting": "work"}, "counts every user"),
        ({"privacy.clip": 1}, "needs both"),
        ({"stop.target": 0.5}, "eval.validation"),
    ],
)
def test_contradictions(settings, cause):
    with pytest.raises(InputError, match=cause):
        to_config(settings)


@pytest.mark.parametrize("clock", ["virtual", "real"])
@pytest.mark.parametrize("name", ["fedprox", "fedavg", "fedbuff"])
def test_a_fleet_times_the_steps_of_drawn_stragglers(quick, toy_data, clock, name):
    drawn = toy.settings(toy_data, algorithm__name=name, train__steps=8, stragglers__share=0.6)
    fleet = {"fleet.devices": [{"step_rate": 4}], "fleet.clock": clock}
    run = quick(drawn | fleet, memory.devices(toy_data, None, None))
    rows = table(run, "ledger")
    assert {row["status"] for row in rows} == {
        "complete",
        "partial" if name == "fedprox" else "dropped",
    }
    for row in rows:
        assert float(row["seconds"]) == pytest.approx(int(row["steps_done"]) / 4, abs=1e-4)
    if name != "fedbuff":
        assert record(run)["model_sha256"] == record(quick(drawn))["model_sha256"]
        assert fleet_seconds(run) == pytest.approx([2] * 3, abs=1e-3)
    assert memory.replays_exactly(run)


def fleet_seconds(run):
    return [float(row["fleet_seconds"]) for row in table(run, "rounds")]
