"""Scores of several labels, pooled over users, against scikit-learn on all samples at once."""

import numpy as np
import pytest
from sklearn import metrics as sk

from fedpace.common.data.schema import Column, Scaling, Schema, target_fields
from fedpace.common.protocol import sums
from fedpace.common.protocol.evaluation import MetricState, Score, Scores
from fedpace.common.tasks.metrics import METRICS
from fedpace.common.tasks.registry import task_of

USERS = [slice(0, 1), slice(1, 60), slice(60, 300)]


def task(name, classes, label_shape, **fields):
    shape = label_shape if name == "segmentation" else (1,)
    common = {"kind": "array", "shape": shape, "default_model": "softmax"}
    return task_of(Schema(task=name, classes=classes, label_shape=label_shape, **common, **fields))


def pooled(task, metric, outputs, y):
    """Return the scores of three users, which must be the same after a sum over nodes."""
    blank = [Score(samples=len(y[rows]), correct=0, loss_sum=0) for rows in USERS]
    parts = [
        task.assess(metric, s, outputs[r], y[r], None) for s, r in zip(blank, USERS, strict=True)
    ]
    scores, states = map(list, zip(*parts, strict=True))
    found = task.pool(METRICS[metric], scores, state := MetricState.of(states)).values
    sent = Scores(test=dict(zip("abc", scores, strict=True)), validation={}, test_tally=state)
    totals = sums.of_scores(sent, task.cells(metric), task.sums)
    ((score, summed),) = sums.to_scores(totals, 1, task.sums).splits
    assert task.pool(METRICS[metric], [score], summed).values == found
    assert set(found) == {"loss", *task.score_names(metric)}
    return found


@pytest.mark.parametrize("missing", [0, 0.3])
def test_f1_and_auc(missing):
    rng = np.random.default_rng(0)
    y = (rng.random((300, 4)) < [0.5, 0.2, 0.1, 0.05]).astype(np.int32)
    logits, known = rng.normal(2 * y - 1.5).astype(np.float32), rng.random(y.shape) >= missing
    found = pooled(task("multilabel", 4, (4,)), "auc", logits, np.where(known, y, -1))
    columns = [(y[k, i], logits[k, i]) for i, k in enumerate(known.T)]
    assert found["micro_f1"] == pytest.approx(sk.f1_score(y[known], logits[known] > 0), 1e-12)
    macro = np.mean([sk.f1_score(truth, scores > 0) for truth, scores in columns])
    assert found["macro_f1"] == pytest.approx(macro, 1e-12)
    auc = np.mean([sk.roc_auc_score(*column) for column in columns])
    assert abs(found["auc"] - auc) <= found["auc_bound"] < 1e-3
    assert found["micro_auc"] == pytest.approx(sk.roc_auc_score(y[known], logits[known]), abs=1e-3)


def test_a_label_that_never_occurs_counts_as_in_scikit_learn():
    y, logits = np.tile(np.int32([1, 0]), (300, 1)), np.tile(np.float32([1, -1]), (300, 1))
    expected = sk.f1_score(y, logits > 0, average="macro", zero_division=0)
    assert pooled(task("multilabel", 2, (2,)), "micro_f1", logits, y)["macro_f1"] == expected


def test_each_number_has_its_error_in_its_own_units():
    rng, scaling = np.random.default_rng(0), Scaling(mean=(5, 9000), std=(2, 800))
    outputs = rng.normal(size=(300, 2)).astype(np.float32)
    predicted = outputs.astype(float) * [2, 800] + [5, 9000]
    y = (predicted + rng.normal(size=(300, 2)) * [1, 50]).astype(np.float32)
    y[rng.random(300) < 0.3, 1] = np.nan
    numbers = task("regression", 2, (2,), class_names=("stay", "cost"), target_scaling=scaling)
    found = pooled(numbers, "loss", outputs, y)
    for name, truth, guess in zip(("stay", "cost"), y.T.astype(float), predicted.T, strict=True):
        pair = truth[~np.isnan(truth)], guess[~np.isnan(truth)]
        assert found[f"rmse_of_{name}"] == pytest.approx(sk.root_mean_squared_error(*pair), 1e-9)
        assert found[f"mae_of_{name}"] == pytest.approx(sk.mean_absolute_error(*pair), 1e-9)


def test_each_class_has_its_accuracy_beside_a_numbers_error():
    rng, targets = np.random.default_rng(0), [Column(name="ward", categories=tuple("abc"))]
    fields = target_fields([*targets, Column(name="stay")])
    scaling = Scaling(mean=(0, 0, 0, 5), std=(1, 1, 1, 2))
    both = task(fields.pop("task"), target_scaling=scaling, **fields)
    ward, stay = rng.integers(3, size=300), rng.normal(5, 2, 300).astype(np.float32)
    y, known = np.c_[np.eye(3)[ward], stay].astype(np.float32), rng.random(300) < 0.7
    outputs = rng.normal(scaling.apply(y.copy())).astype(np.float32)
    y[~known, :3] = np.nan
    found = pooled(both, "accuracy", outputs, y)
    accuracy = sk.accuracy_score(ward[known], outputs[known, :3].argmax(axis=1))
    assert found["accuracy"] == found["accuracy_of_ward"] == pytest.approx(accuracy, 1e-12)
    error = sk.root_mean_squared_error(stay.astype(float), outputs[:, 3].astype(float) * 2 + 5)
    assert found["rmse"] == found["rmse_of_stay"] == pytest.approx(error, 1e-9)


def test_dice_leaves_out_the_background_and_the_pixels_without_a_class():
    rng = np.random.default_rng(0)
    y = rng.choice([-1, 0, 1, 2], (300, 3, 5), p=[0.1, 0.6, 0.2, 0.1]).astype(np.int32)
    logits = rng.normal(size=(*y.shape, 3)) + np.eye(3)[y]
    found = pooled(task("segmentation", 3, (3, 5)), "dice", logits, y)
    pair = y[y >= 0], logits.argmax(axis=-1)[y >= 0]
    assert found["dice"] == pytest.approx(sk.f1_score(*pair, labels=[1, 2], average="macro"), 1e-12)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(*pair), 1e-12)
