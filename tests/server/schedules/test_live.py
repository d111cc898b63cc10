"""Asynchronous rounds on nodes with speeds of their own."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from fedpace.common.errors import InputError
from fedpace.common.protocol.evaluation import EvaluateRequest
from fedpace.common.protocol.training import TrainRequest
from fedpace.report.analysis import Analysis
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, reference, toy
from tests.support.helpers import command, record, table
from tests.support.reference import assert_reached


def settings(data, **changes):
    base = {"algorithm__name": "fedbuff", "train__clients_per_round": 2, "train__steps": 4}
    return toy.settings(data, **base | {"rounds": 40, "eval__every": 5} | changes)


def nodes(data, slow=3):
    return memory.devices(data, 41, slow)


def pauses(run, node):
    rows = [row for row in table(run, "ledger") if row["node"] == node]
    return [
        float(then["start_seconds"]) - float(first["start_seconds"]) - float(first["seconds"])
        for first, then in pairwise(rows)
    ]


def test_the_ledger_is_true_of_the_model(quick, toy_data, start):
    run, models = quick(settings(toy_data), nodes(toy_data)), [start]
    rows = table(run, "ledger")
    for pair in zip(rows[::2], rows[1::2], strict=True):
        total = 0
        for row in pair:
            assert int(row["round"]) == len(models)
            staleness, user = int(row["staleness"]), row["user"].lstrip("'")
            number, repeat = len(models) - staleness, int(row["repeat"])
            trained = reference.local(models[number - 1], number, user, 4, repeat=repeat)
            total += (trained - models[number - 1]) / np.sqrt(1 + staleness)
        models.append(models[-1] + total / 2)
    assert_reached(run, models[-1])
    assert max(int(row["staleness"]) for row in rows) >= 6
    assert memory.replays_exactly(run)
    assert "can train only 2 at once" in record(run)["notes"][0]


def test_a_quick_node_waits_neither_for_a_slow_one_nor_for_its_evaluation(quick, toy_data):
    def slow_scoring(transport, node, question, answer):
        if isinstance(question.content, EvaluateRequest) and node.step_rate == 3:
            transport.clock.sleep(0.3)

    run = quick(settings(toy_data), nodes(toy_data), slow_scoring)
    assert max(pauses(run, "slow-1")) < 1e-3
    scored = [int(row["round"]) for row in table(run, "rounds") if row["test_accuracy"]]
    assert scored == [1, *range(5, 41, 5)]
    assert {row["test_samples"] for row in table(run, "rounds")} == {"", "152"}
    measures = Analysis.read(run).trials[0].measures
    assert measures["slow_work_share"] < 0.05 < 0.2 < measures["slow_data_share"]


def test_evaluations_do_not_pile_up_behind_a_slow_node(quick, toy_data):
    run = quick(settings(toy_data, rounds=80, eval__every=1), nodes(toy_data, slow=0.01))
    scored = [int(row["round"]) for row in table(run, "rounds") if row["test_accuracy"]]
    assert scored == [*range(1, 65), 80]
    assert "left out" in record(run)["notes"][1]
    assert memory.replays_exactly(run)


def test_a_node_that_never_finished_is_named(quick, toy_data):
    run = quick(settings(toy_data, rounds=3), nodes(toy_data, slow=0.1))
    assert "slow-2 finished no trip" in record(run)["notes"][-1]
    assert Analysis.read(run).trials[0].measures["slow_work_share"] == 0


def test_it_stops_at_the_round_that_met_the_target(quick, toy_data):
    keys = {"eval__validation": 0.3, "stop__patience": 2, "stop__tolerance": 1}
    run = quick(settings(toy_data, **keys), nodes(toy_data, slow=0.5))
    assert (record(run)["stopped"], record(run)["rounds_done"]) == ("converged", 10)
    assert table(run, "rounds")[-1]["model_sha256"] == record(run)["model_sha256"]
    assert memory.replays_exactly(run)


@pytest.mark.parametrize("fate", ["lost", "late"])
def test_a_node_that_leaves_or_hangs_holds_nobody_up(quick, toy_data, fate):
    def meddle(transport, node, question, answer):
        task = question.content
        if isinstance(task, TrainRequest) and node.step_rate == 3 and task.round == 1:
            transport.leave(node.name) if fate == "lost" else transport.clock.sleep(4)

    keys = {"stragglers__deadline": 2, "stragglers__grace": 0.1, "rounds": 60}
    run = quick(settings(toy_data, **keys), nodes(toy_data), meddle)
    slow = [row["status"] for row in table(run, "ledger") if row["node"] == "slow-2"]
    assert slow[0] == fate and set(slow[1:]) == (set() if fate == "lost" else {"complete"})
    assert max(pauses(run, "slow-1")) < 0.06
    assert memory.replays_exactly(run)


def test_work_in_flight_is_done_again_after_a_resume(toy_data, tmp_path, feddyn):
    def interrupt(transport, node, question, answer):
        if getattr(question.content, "round", 0) == 19:
            raise KeyboardInterrupt

    keys = {"algorithm__name": feddyn, "algorithm__schedule": "fedbuff"}
    keys |= {"compression__method": "topk", "compression__error_feedback": True}
    with pytest.raises(KeyboardInterrupt):
        memory.start(tmp_path / "run", settings(toy_data, **keys), nodes(toy_data), interrupt)
    (flight,) = checkpoint.read(tmp_path / "run/checkpoint.npz", None).flights
    run = memory.finish(RunFolder(tmp_path / "run"), nodes(toy_data))
    rows = [row for row in table(run, "ledger") if row["node"] == "slow-2"]
    assert flight.round in {int(row["round"]) - int(row["staleness"]) for row in rows}
    assert memory.replays_exactly(run)


def test_an_enforced_fleet_loses_its_dropouts(quick, toy_data):
    fleet = {"fleet__devices": [{"step_rate": 20, "dropout": 0.3}], "fleet__clock": "real"}
    run = quick(settings(toy_data, rounds=150, **fleet), memory.devices(toy_data, 0, 0))
    counts = Counter(row["status"] for row in table(run, "ledger"))
    assert counts["complete"] == 300
    assert counts["lost"] / counts.total() == pytest.approx(0.3, abs=0.06)
    assert memory.replays_exactly(run)


def test_calibration_predicts_a_second_run(quick, toy_data, tmp_path):
    fleet = tmp_path / "fleet.csv"
    command("calibrate", quick(settings(toy_data), nodes(toy_data)), "-o", fleet)
    second = settings(toy_data, train__steps=7, train__clients_per_round=3)
    found = [quick(second, nodes(toy_data)), quick(second | {"fleet.file": str(fleet)})]
    real, predicted = (Analysis.read(run).trials[0].measures for run in found)
    for name in ("fleet_seconds", "staleness", "slow_work_share"):
        assert predicted[name] == pytest.approx(real[name], rel=0.02)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("measure.dissimilarity", True, "hold every node up"),
        ("selection.name", "power-of-choice", "selection.loss=last"),
    ],
)
def test_what_would_make_nodes_wait_is_refused(quick, toy_data, key, value, cause):
    with pytest.raises(InputError, match=cause):
        quick(settings(toy_data) | {key: value}, nodes(toy_data))
