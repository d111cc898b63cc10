"""Asynchronous rounds on nodes with speeds of their own."""

from collections import Counter
from itertools import groupby, pairwise

import numpy as np
import pytest

from fedpace.common.protocol.evaluation import EvaluateRequest, GradientRequest
from fedpace.common.protocol.training import LossRequest, TrainRequest
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from fedpace.studies.analysis import Analysis
from tests.support import memory, reference, toy
from tests.support.helpers import command, record, table
from tests.support.processes import timeless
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
    run = quick(settings(toy_data), nodes(toy_data))
    rows = table(run, "ledger")
    assert [int(row["round"]) for row in rows] == sorted([*range(1, 41)] * 2)
    assert_reached(run, models_of(run, start)[-1])
    assert max(int(row["staleness"]) for row in rows) >= 6
    assert memory.replays_exactly(run)
    assert "can train only 2 at once" in record(run)["notes"][0]


def test_a_quick_node_waits_neither_for_a_slow_one_nor_for_its_evaluation(quick, toy_data):
    def slow_scoring(transport, node, request, response):
        if isinstance(request.content, EvaluateRequest) and node.step_rate == 3:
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
    def meddle(transport, node, request, response):
        task = request.content
        if isinstance(task, TrainRequest) and node.step_rate == 3 and task.round == 1:
            transport.leave(node.name) if fate == "lost" else transport.clock.sleep(4)

    keys = {"stragglers__deadline": 2, "stragglers__grace": 0.1, "rounds": 60}
    run = quick(settings(toy_data, **keys), nodes(toy_data), meddle)
    slow = [row["status"] for row in table(run, "ledger") if row["node"] == "slow-2"]
    assert slow[0] == fate and set(slow[1:]) == (set() if fate == "lost" else {"complete"})
    assert max(pauses(run, "slow-1")) < 0.06
    assert memory.replays_exactly(run)


def test_work_in_flight_is_done_again_after_a_resume(toy_data, tmp_path, feddyn):
    def interrupt(transport, node, request, response):
        if getattr(request.content, "round", 0) == 19:
            raise KeyboardInterrupt

    keys = {"algorithm__name": feddyn, "algorithm__schedule": "fedbuff"}
    keys |= {"compression__method": "topk", "compression__error_feedback": True}
    with pytest.raises(KeyboardInterrupt):
        memory.start(tmp_path / "run", settings(toy_data, **keys), nodes(toy_data), interrupt)
    (trip,) = checkpoint.read(tmp_path / "run/checkpoint.npz").pending
    run = memory.finish(RunFolder(tmp_path / "run"), nodes(toy_data))
    rows = [row for row in table(run, "ledger") if row["node"] == "slow-2"]
    assert trip.round in {int(row["round"]) - int(row["staleness"]) for row in rows}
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


def slowly(kind):
    def meddle(transport, node, request, response):
        if isinstance(request.content, kind) and node.step_rate == 3:
            transport.clock.sleep(0.3)

    return meddle


def models_of(run, start):
    """The model after each round, by NumPy from the ledger and the mu of each round."""
    models, mus = [start], [float(row["mu"]) for row in table(run, "rounds")]
    for _, rows in groupby(table(run, "ledger"), lambda row: row["round"]):
        total = 0
        for row in rows:
            staleness, user = int(row["staleness"]), row["user"].lstrip("'")
            number, repeat = len(models) - staleness, int(row["repeat"])
            begun = models[number - 1]
            trained = reference.local(begun, number, user, 4, repeat=repeat, mu=mus[number - 1])
            total += (trained - begun) / np.sqrt(1 + staleness)
        models.append(models[-1] + total / 2)
    return models


def test_an_adaptive_mu_follows_late_losses_and_nobody_waits(quick, toy_data, start):
    keys = settings(toy_data, algorithm__mu_rule="adaptive", algorithm__mu=0.3, rounds=100)
    run = quick(keys, nodes(toy_data), slowly(LossRequest))
    models, rows = models_of(run, start), table(run, "rounds")
    assert_reached(run, models[-1])
    observed = [row for row in rows if row["panel_loss"]]
    assert len(observed) > 5 and len({row["mu"] for row in rows}) > 1
    for row in observed:
        model = models[int(row["panel_round"])]
        loss = reference.mean({user: reference.loss(model, user) for user in reference.SIZES})
        assert float(row["panel_loss"]) == pytest.approx(loss, rel=1e-4)
        assert int(row["panel_round"]) < int(row["round"])
    assert max(pauses(run, "slow-1")) < 1e-3
    assert memory.replays_exactly(run)
    assert timeless(run.with_name(f"{run.name}-replayed"), "rounds") == timeless(run, "rounds")


def test_dissimilarity_is_measured_while_the_quick_node_trains(quick, toy_data, start):
    keys = settings(toy_data, measure__dissimilarity=True)
    run = quick(keys, nodes(toy_data), slowly(GradientRequest))
    measured = [
        pair
        for pair in zip(table(run, "rounds"), models_of(run, start)[1:], strict=True)
        if pair[0]["dissimilarity"]
    ]
    assert len(measured) == 9
    for row, model in measured:
        gradients = {user: reference.gradient(model, user) for user in reference.SIZES}
        spread = np.mean([np.sum((g - reference.mean(gradients)) ** 2) for g in gradients.values()])
        assert float(row["dissimilarity"]) == pytest.approx(spread, rel=1e-3)
    assert max(pauses(run, "slow-1")) < 1e-3


def test_a_selector_gets_its_losses_and_nobody_waits_for_them(quick, toy_data, start):
    answers, starts = {}, []

    def meddle(transport, node, request, response):
        slowly(LossRequest)(transport, node, request, response)
        if isinstance(request.content, LossRequest):
            answers.setdefault(node.name, {})[request.content.user] = response.content.mean
        if isinstance(request.content, TrainRequest) and node.name in answers:
            starts.append((request.content.user, answers.pop(node.name)))

    keys = {"selection__name": "power-of-choice", "selection__candidates": 20}
    run = quick(settings(toy_data, train__concurrency=2, **keys), nodes(toy_data), meddle)
    assert len(starts) > 60
    assert all(user == max(losses, key=losses.get) for user, losses in starts)
    assert sum(int(row["polled"] or 0) for row in table(run, "rounds")) >= 2 * len(starts)
    # It pauses for its own users' losses, which take it 4/3 of a step, and not for the slow node's.
    assert max(pauses(run, "slow-1")) < 4 / 3 / 41 + 1e-3
    assert_reached(run, models_of(run, start)[-1])
    assert memory.replays_exactly(run)
