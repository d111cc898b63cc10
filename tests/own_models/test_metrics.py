"""Compiled metrics, against Keras's `evaluate` on all users' samples together."""

import pytest

from fedpace.common.errors import InputError
from tests.support import toy, zoo
from tests.support.helpers import command, record, table


def test_they_are_pooled_and_can_be_the_score(on_keras, tmp_path):
    x, y = zoo.write(tmp_path, "two", sizes=(150, 9, 30))
    keys = {"eval__metric": "precision", "train__lr": 0.3, "train__batch_size": 20}
    settings = toy.settings(tmp_path, model__name=zoo.name("with_metrics"), **keys)
    run, spread = on_keras(settings), on_keras(settings, nodes=3)
    model, last = zoo.trained("with_metrics", tmp_path, run), table(run, "rounds")[-1]
    model.run_eagerly = True
    expected = model.evaluate(x, y, batch_size=len(x), verbose=0, return_dict=True)
    for ours in ("precision", "keras_auc", "keras_accuracy", "loss"):
        theirs = expected[ours.removeprefix("keras_")]
        assert float(last[f"test_{ours}"]) == pytest.approx(theirs, rel=1e-5)
        assert table(spread, "rounds")[-1][f"test_{ours}"] == last[f"test_{ours}"]
    secure = table(on_keras(settings | {"privacy.secure_aggregation": True}, nodes=3), "rounds")[-1]
    assert float(secure["test_keras_auc"]) == pytest.approx(expected["auc"], rel=1e-3)
    own = model.evaluate(x[159:], y[159:], verbose=0, return_dict=True)["precision"]
    assert float(table(run, "users")[2]["test_precision"]) == pytest.approx(own)
    command("report", run)
    assert "precision" in (run / "report.html").read_text().lower()

    with pytest.raises(InputError, match="precision"):
        on_keras(settings | {"eval.metric": "precisoin"})


def test_those_that_cannot_be_pooled_are_named(on_keras, tmp_path):
    x, y = zoo.write(tmp_path, "three", sizes=(20, 9))
    name = zoo.name("with_unpoolable_metrics")
    run = on_keras(toy.settings(tmp_path, model__name=name, train__batch_size=20))
    notes = " ".join(record(run)["notes"])
    assert "worst is left out" in notes and "each_f1 is left out" in notes
    predicted = zoo.trained("with_unpoolable_metrics", tmp_path, run)(x).numpy().argmax(axis=1)
    each = [
        2 * ((predicted == c) & (y == c)).sum() / ((predicted == c).sum() + (y == c).sum())
        for c in range(3)
    ]
    assert float(table(run, "rounds")[-1]["test_f1_score"]) == pytest.approx(sum(each) / 3, 1e-5)
