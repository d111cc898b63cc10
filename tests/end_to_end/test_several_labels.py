"""Text, several labels and masks, from their sources to predictions."""

import shutil

import numpy as np
import pytest
from sklearn import metrics as sk

import fedpace
from fedpace.client.engines.registry import keras_engine
from fedpace.client.site import Site
from fedpace.common.model.keras_model import KerasModel
from tests.support import memory
from tests.support.helpers import ROOT, command, record, table
from tests.support.labelled import WARDS, outcomes, reviews, squares, wards


def test_text_with_several_labels_on_real_nodes_as_in_one_process(train, tmp_path):
    source = reviews() | {name: outcomes()[name] for name in ("a", "fever")}
    source["label"] = [
        None if row % 7 == 0 else y == "good" for row, y in enumerate(source["label"])
    ]
    data = fedpace.prepare(
        source, tmp_path / "data", text_column="text", label_column=["label", "fever"], tf=0.7
    )
    keys = {"data.path": data.path, "rounds": 10, "eval.metric": "auc", "stragglers.share": 0.4}
    keys |= {"algorithm.name": "fedprox", "privacy.secure_aggregation": True}
    run = tmp_path / "run"
    command(
        "run", *(f"{k}={v}" for k, v in keys.items()), "--on", "cluster", "--nodes", 2, "-o", run
    )
    assert (
        record(run)["model_sha256"]
        == record(train(keys | {"data.path": str(data.path)}))["model_sha256"]
    )
    rows, last = fedpace.load(run).predict(data), table(run, "rounds")[-1]
    truth = np.array(
        [[source[name][row["row"] - 1] for name in ("label", "fever")] for row in rows], float
    )
    scores = np.array([[row[f"probability_{name}"] for name in ("label", "fever")] for row in rows])
    known = ~np.isnan(truth)
    assert float(last["test_micro_f1"]) == pytest.approx(
        sk.f1_score(truth[known], scores[known] > 0.5)
    )
    assert float(last["test_auc"]) > 0.85


def test_sites_agree_on_classes_beside_a_number_and_learn_both(tmp_path):
    source, nodes = wards(300), []
    for name, lacks in (("u0", "east"), ("u1", "west")):
        rows = (np.array(source["user"]) == name) & (source["ward"] != lacks)
        own = {column: np.array(values)[rows] for column, values in source.items()}
        data = fedpace.prepare(own, tmp_path / name, **WARDS).path
        site = Site(tmp_path / f"{name}-state")
        nodes.append(memory.node(data, name, keras_engine, is_device=True, site=site))
    keys = {"rounds": 30, "eval.every": 30, "train.lr": 0.3}
    run = memory.start(tmp_path / "run", keys, nodes, None, KerasModel)
    rows = fedpace.load(run).predict({"a": [1, -1], "b": [-1.5, 1.5]})
    assert [row["prediction_ward"] for row in rows] == ["east", "west"]
    assert [row["prediction_fever"] for row in rows] == ["yes", "no"]
    assert [row["prediction_stay"] for row in rows] == pytest.approx([6, 4], abs=0.02)


def test_a_unet_finds_squares(train, tmp_path):
    images, masks = squares(60)
    data = fedpace.prepare((images, masks), tmp_path / "data", users=2)
    run = train({"data.path": str(data.path), "rounds": 8, "train.batch_size": 5, "eval.every": 8})
    rows = fedpace.load(run).predict(data)
    dice = sk.f1_score(*(np.ravel([row[name] for row in rows]) for name in ("label", "prediction")))
    assert float(table(run, "rounds")[-1]["test_dice"]) == pytest.approx(dice) and dice > 0.8


def test_several_numbers_are_predicted_in_their_own_units(train, tmp_path):
    options = {
        "label_column": ["stay", "cost"],
        "task": "regression",
        "skip_columns": "fever,cough",
    }
    run = train(
        {
            "data.path": str(fedpace.prepare(outcomes(), tmp_path / "data", **options).path),
            "rounds": 20,
        }
    )
    (row,) = fedpace.load(run).predict({"a": 1, "b": -1})
    assert (row["prediction_stay"], row["prediction_cost"]) == pytest.approx((6, 9800), rel=0.01)


def test_a_number_is_learnt_from_text_at_the_default_rate(train, tmp_path):
    source = reviews() | {"label": [40.0 * (y == "good") for y in reviews()["label"]]}
    data = fedpace.prepare(source, tmp_path / "data", task="regression")
    run = train({"data.path": str(data.path), "rounds": 60, "eval.every": 60})
    assert float(table(run, "rounds")[-1]["test_rmse"]) < record(run)["guess"] / 4


@pytest.mark.parametrize(("number", "column"), [(5, "fever"), (6, "ward=east")])
def test_a_released_format_with_text_and_several_labels_goes_on(tmp_path, number, column):
    folder = ROOT / f"tests/fixtures/format-{number}"
    run = shutil.copytree(folder / "run", tmp_path / "run")
    command("predict", run, folder / "data", "-o", tmp_path / "tested.csv")
    ours, released = (
        [float(row[f"probability_{column}"]) for row in table(each, "tested")]
        for each in (tmp_path, folder)
    )
    assert ours == pytest.approx(released, 1e-4)
    command("resume", run, "rounds=3", "--data", folder / "data")
    assert float(table(run, "rounds")[-1]["test_loss"]) < float(
        table(run, "rounds")[0]["test_loss"]
    )
