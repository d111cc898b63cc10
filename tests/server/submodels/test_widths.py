"""Where widths come from, what they cost, and what is refused."""

import re

import numpy as np
import pytest

import fedpace
from fedpace.client.site import Site
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.training import TrainRequest
from fedpace.conformance import check_settings
from tests.server.nodes.test_what_leaves import items, listed
from tests.support.helpers import command, examples, record, saved_weights, table

# The weights of the model `hidden`, each of which is multiplied once.
SIZES = {1: 87, 0.5: 37, 0.25: 18}
COSTS = {width: 0.1 + 0.9 * size / 87 for width, size in SIZES.items()}


def test_a_device_sends_fewer_bytes_and_steps_faster(lab):
    sent = {}

    def listen(transport, node, request, response):
        if isinstance(request.content, TrainRequest):
            both = request.weights, response.arrays
            sent[request.content.user] = [sum(a.size for a in arrays) for arrays in both]

    run = lab.run(lab.settings(rounds=1, train__steps=10), meddle=listen)
    assert sent == {"b": [37, 37], "é": [37, 37], "c": [18, 18], "one": [87, 87], "=few": [87, 87]}
    (row,) = table(run, "rounds")
    assert int(row["bytes_up"]) == int(row["bytes_down"]) == 4 * (2 * 37 + 18 + 2 * 87)
    for trip in table(run, "ledger"):
        assert float(trip["seconds"]) == pytest.approx(COSTS[float(trip["width"])], abs=1e-6)
    assert "widths" in fedpace.load(run).plots() and fedpace.load(run).plot("widths").axes


def test_throttled_nodes_take_the_steps_that_a_fleet_predicts(lab, tmp_path):
    keys = {"train__steps": 100, "stragglers__deadline": 2, "algorithm__partial_work": "keep"}
    settings, found = lab.settings("normalized", widths={}, **keys), set()
    slow = {"is_device": True, "step_rate": 10, "site": Site(tmp_path / "state")}
    nodes = lab.nodes(settings, slow, slow | {"width": 0.5})
    run = lab.run(settings, nodes, lambda _, __, *exchange: found.update(items(*exchange)))
    assert {"hello.width", "statistics.arrays"} <= found <= listed()["plain"]
    command("calibrate", run, "-o", fleet := tmp_path / "fleet.csv")
    predicted = lab.run(settings | {"fleet.file": str(fleet)})
    for real, modelled in zip(table(run, "ledger"), table(predicted, "ledger"), strict=True):
        steps = int(20 / record(run)["widths"][real["width"]])
        assert real["width"] == modelled["width"] == {"n0": "1.0", "n1": "0.5"}[real["node"]]
        assert int(real["steps_done"]) == steps and abs(int(modelled["steps_done"]) - steps) <= 1
    assert lab.replayed(run).first_difference() is None


def test_auto_gives_a_fleet_the_widest_model_that_fits(lab):
    rates = {"b": 10.1, "c": 5, "é": 3, "one": 1}
    devices = [{"user": user, "step_rate": rate} for user, rate in rates.items()]
    settings = lab.settings(
        widths={}, submodel__width="auto", stragglers__deadline=1, train__steps=10
    )
    devices.append({"step_rate": 99, "width": "50%"})
    run = lab.run(settings | {"fleet.devices": devices, "rounds": 1})
    found = {row["user"]: (float(row["width"]), row["status"]) for row in table(run, "ledger")}
    done = {"b": 1, "'=few": 0.5, "c": 0.5, "é": 0.25}
    assert found == {user: (w, "complete") for user, w in done.items()} | {"one": (0.25, "dropped")}


def test_auto_follows_a_real_nodes_pace(lab):
    keys = {"submodel__width": "auto", "stragglers__deadline": 1, "train__steps": 10, "rounds": 12}
    settings = lab.settings(widths={}, **keys)

    def change_speed(transport, node, request, response):
        if isinstance(request.content, TrainRequest):
            rate = 6 if 2 <= request.content.round < 5 else 20
            vars(node).update(step_rate=rate)

    run = lab.run(settings, lab.nodes(settings, {"is_device": True, "step_rate": 20}), change_speed)
    widths = {int(row["round"]): float(row["width"]) for row in table(run, "ledger")}
    assert [widths[number] for number in (1, 2, 4, 5, 12)] == [1, 1, 0.5, 0.5, 1]
    assert lab.replayed(run).first_difference() is None


def test_the_runs_model_is_the_widest_that_was_trained(lab):
    run = lab.run(lab.settings(submodel__width=0.5))
    assert [array.shape for array in saved_weights(run)[1::2]] == [(2,), (4,), (3,)]
    assert len(list(fedpace.load(run).predict(np.ones((2, 4))))) == 2
    rolled = lab.run(lab.settings(submodel__width=0.5, algorithm__name="fedrolex"))
    assert (record(run)["width"], record(rolled)["width"]) == (0.5, 1)


def test_a_compiled_model_with_frozen_and_custom_layers_is_cut_where_it_can_be(lab, capsys):
    settings = lab.settings("compiled", widths={"b": 0.5}) | {"train.lr": None}
    run = lab.run(settings)
    assert "stay whole, with the channels that they take: doubling." in capsys.readouterr().err
    assert record(run)["config"]["train"]["optimizer"] == "compiled"
    assert float(table(run, "rounds")[-1]["test_top"]) > 0
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}
    assert (run / "widths").is_dir() and len(list((run / "widths").iterdir())) == 2


def test_the_manuals_heterofl_planner_conforms(lab, tmp_path):
    (file := tmp_path / "heterofl.py").write_text(examples("how-to/planners.md", "python")[2])
    keys = {"train__planner": f"{file}:HeteroFL", "submodel__widths": "1,0.5", "rounds": 5}
    settings = lab.settings(widths={}, submodel__rule="planner", train__clients_per_round=2, **keys)
    synchronous, asynchronous, secure = check_settings(settings, lab.finish)
    assert "Passed" in synchronous and "Passed" in asynchronous and "only the sum" in secure
    file.write_text(file.read_text().replace("range(count)", "[0] * count"))
    with pytest.raises(
        RunError, match=r"fails in channels: .* 2 different whole numbers from 0 to 3"
    ):
        lab.run(settings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"submodel__width": 0}, "submodel.width = 0 should be above 0 and at most 1, or auto"),
        ({"submodel__width": "1.5"}, "should be above 0 and at most 1"),
        ({"submodel__width": "1/0"}, "should be above 0 and at most 1"),
        ({"submodel__width": 0.2}, "leave the layer dense empty, which has 4 channels"),
        ({"submodel__width": "auto"}, "Set stragglers.deadline"),
        ({"submodel__widths": "1,0.5"}, "what submodel.width=auto or a train.planner chooses"),
        ({"model__name": "softmax"}, "it has no hidden layer"),
        ({"model": "subclassed"}, "is a Net"),
        ({"privacy__clip": 1, "privacy__epsilon": 1}, "not for sub-models"),
        ({"privacy__secure_aggregation": True}, "sees only the sum"),
        ({"algorithm__correction": "scaffold"}, "needs the whole model"),
        ({"algorithm__personal": "fedper"}, "needs the whole model"),
        ({"algorithm__aggregate": "krum"}, "needs the whole model"),
        ({"selection__name": "power-of-choice"}, "needs the whole model"),
    ],
)
def test_what_cannot_work_is_refused_before_training(lab, tmp_path, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        lab.run(lab.settings(**keys))
    assert not any(tmp_path.iterdir())


def test_a_nodes_width_is_never_ignored(lab):
    settings = lab.settings(widths={}, submodel__width=0.5)
    run = lab.run(settings, narrow := lab.nodes(settings, {"width": 0.25}))
    assert {row["width"] for row in table(run, "ledger")} == {"0.25"}
    with pytest.raises(InputError, match="n0 was started with --width"):
        lab.run(lab.settings(widths={}, algorithm__name="fedavg"), narrow)
    assert "above 0 and at most 1" in command("client", "--width", "2", code=2).stderr
    with pytest.raises(InputError, match="cannot add or remove sub-models"):
        lab.replayed(lab.run(lab.settings(rounds=1)), **{"algorithm.name": "fedavg"})
