"""The automatic deadline, and custom planners."""

import math
import re

import numpy as np
import pytest

from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.training import TrainRequest
from fedpace.conformance import check_settings
from tests.support import memory, toy
from tests.support.helpers import examples, table

AUTO = {"algorithm__name": "fedprox", "stragglers__deadline": "auto", "train__steps": 40}


def deadlines(run):
    by_round = {row["round"]: float(row["deadline"] or "nan") for row in table(run, "ledger")}
    return np.array(list(by_round.values()))


def fleet(slowness):
    kinds = [(0.6, 100, 0.01), (0.4, 8, 0.02)]
    return [
        {"share": share, "step_rate": rate / slowness, "jitter": 0.2, "latency": latency * slowness}
        for share, rate, latency in kinds
    ]


@pytest.mark.parametrize("schedule", ["synchronous", "fedbuff"])
def test_it_behaves_the_same_on_a_fleet_a_thousand_times_slower(quick, toy_data, schedule):
    settings = toy.settings(toy_data, rounds=12, algorithm__schedule=schedule, **AUTO)
    fast, slow = (quick(settings | {"fleet.devices": fleet(each)}) for each in (1, 1000))
    np.testing.assert_allclose(1000 * deadlines(fast), deadlines(slow), rtol=1e-3)
    models = [[row["model_sha256"] for row in table(run, "rounds")] for run in (fast, slow)]
    assert models[0] == models[1] and "partial" in {row["status"] for row in table(fast, "ledger")}
    assert memory.replays_exactly(slow)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox"])
def test_equal_devices_all_finish(quick, toy_data, algorithm):
    keys = AUTO | {"algorithm__name": algorithm, "fleet__devices": [{"step_rate": 10}]}
    run = quick(toy.settings(toy_data, **keys))
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}
    np.testing.assert_allclose(deadlines(run), [math.nan, 1.2 * 4, 1.2 * 4])


def test_it_follows_a_node_that_slows_down_and_recovers(quick, toy_data):
    def change_speed(transport, node, request, response):
        if isinstance(request.content, TrainRequest) and node.name == "slow-2":
            vars(node).update(step_rate=5 if 5 <= request.content.round < 15 else 100)

    run = quick(
        toy.settings(toy_data, rounds=24, **AUTO), memory.devices(toy_data, 100, 100), change_speed
    )
    found = deadlines(run)
    assert found[3] == pytest.approx(1.2 * 0.4, rel=0.01) == found[-1]
    # An eighth of 40 steps at 5 a second, and far less than it takes to wait for them all.
    assert 1 <= found[13] < 1.3
    slow = [row for row in table(run, "ledger") if (row["round"], row["node"]) == ("14", "slow-2")]
    assert slow and all(row["status"] == "partial" and int(row["steps_done"]) >= 5 for row in slow)
    assert memory.replays_exactly(run)


def test_one_hopeless_device_does_not_hold_up_the_rest(quick, toy_data):
    devices = [{"user": "b", "step_rate": 0.001}, {"step_rate": 40}]
    run = quick(toy.settings(toy_data, rounds=10, fleet__devices=devices, **AUTO))
    assert deadlines(run)[1:].max() <= 8 * 1.2 * 1.001


def test_slow_devices_can_be_left_out(quick, toy_data):
    devices = [{"user": "b", "step_rate": 2}, {"user": "c", "step_rate": 3}, {"step_rate": 1}]
    settings = toy.settings(toy_data, fleet__devices=devices, fleet__min_step_rate=2)
    assert sorted(row["user"] for row in table(quick(settings), "ledger")) == [*"bbbccc"]
    with pytest.raises(InputError, match="No user who trains has a device as fast"):
        quick(settings | {"fleet.min_step_rate": 4})


@pytest.fixture
def planner(tmp_path):
    def write(name, code):
        (file := tmp_path / f"{name}.py").write_text(code)
        return {"train.planner": f"{file}:{name}"}

    return write


def test_the_manuals_pacer_moves_the_deadline_and_replays_without_its_file(
    quick, toy_data, planner, tmp_path
):
    settings = toy.settings(toy_data, **AUTO | {"stragglers__deadline": 0.1})
    settings |= planner("Pacer", examples("how-to/planners.md", "python")[0])
    run = quick(settings | {"train.planner_options.stragglers": 0.25}, memory.devices(toy_data, 50))
    np.testing.assert_allclose(deadlines(run), 0.1 * np.exp([0, 0.75, 1.5]))
    (tmp_path / "Pacer.py").unlink()
    assert memory.replays_exactly(run)


def test_the_manuals_steps_for_each_user(quick, toy_data, planner):
    settings = toy.settings(toy_data, train__steps=10, stragglers__deadline=1)
    settings |= planner("AsManyAsFit", examples("how-to/planners.md", "python")[1])
    settings["fleet.devices"] = [{"user": "b", "step_rate": 7}, {"step_rate": 100}]
    rows = table(quick(settings), "ledger")
    planned = {user: [int(r["steps_planned"]) for r in rows if r["user"] == user] for user in "bc"}
    assert planned == {"b": [10, 7, 9], "c": [10, 12, 14]}
    lines = list(check_settings(settings | {"rounds": 5}, memory.finish))
    assert [line.split()[0] for line in lines] == ["Passed"] * 3


@pytest.mark.parametrize(
    ("body", "keys", "error", "message"),
    [
        ("def steps(self, trip): return 2.5", {}, RunError, "a whole number from 1, and gave 2.5"),
        ("def steps(self, trip): trip.steps = 2", {}, RunError, "fails in steps, at line 3"),
        ("def deadline(self, trip): return 1", {}, InputError, "Set stragglers.deadline"),
        ("def deadline(self, trip): return -1", AUTO, RunError, "seconds above 0"),
        ("def deadline(self, trip): pass", {"stragglers__deadline": 1}, RunError, "and gave None"),
        ("def width(self, trip): return 1", {}, InputError, "Set submodel.widths"),
        ("def step(self, trip): return 1", {}, InputError, "Did you mean steps"),
        ("def observe(self, trips): self.state['a'] = 'b'", {}, RunError, "no array or number"),
        (
            "def steps(self, trip): return 1",
            {"privacy__clip": 1, "privacy__epsilon": 1},
            InputError,
            "would not hold",
        ),
    ],
)
def test_a_planners_mistakes_are_named(quick, toy_data, planner, body, keys, error, message):
    bad = planner("Bad", f"import fedpace\nclass Bad(fedpace.Planner):\n    {body}\n")
    with pytest.raises(error, match=re.escape(message)):
        quick(toy.settings(toy_data, **keys) | bad)


def test_users_with_much_data_are_not_dropped_for_it(quick, toy_data):
    keys = {"stragglers__deadline": "auto", "fleet__devices": [{"step_rate": 10}], "rounds": 6}
    assert {row["status"] for row in table(quick(toy.settings(toy_data, **keys)), "ledger")} == {
        "complete"
    }
