"""Whole runs' scores against NumPy and SciPy on the pooled samples."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import mannwhitneyu

import fedpace
from fedpace.common.errors import InputError
from tests.support import memory
from tests.support.helpers import record, saved_weights, table
from tests.support.processes import timeless

SIZES = {"a": 300, "b": 120, "c": 40, "d": 1}


def make_data(folder, classes, sizes=SIZES):
    """Prepare a dataset, for regression if `classes` is 0. Return its path and its arrays."""
    rng, given = np.random.default_rng(classes), {}
    mixing = rng.normal(size=(3, max(1, classes)))
    for split in ("train", "test"):
        user = np.repeat(list(sizes), list(sizes.values()))
        x = rng.normal(size=(len(user), 3)).astype(np.float32) + (user == "b")[:, None]
        signal = x @ mixing + rng.normal(size=(len(user), max(1, classes)))
        y = (signal - np.arange(classes)).argmax(axis=1) if classes else 5000 + 300 * signal[:, 0]
        given |= {f"x_{split}": x, f"y_{split}": y, f"user_{split}": user}
    options = {} if classes else {"task": "regression", "scale": "standard"}
    return fedpace.prepare(given, folder / "data", **options).path, given


def auc(y, logits):
    probabilities = softmax(logits.astype(float), axis=1)
    sides = [(probabilities[y == k, k], probabilities[y != k, k]) for k in np.unique(y)]
    return np.mean([mannwhitneyu(p, n).statistic / (len(p) * len(n)) for p, n in sides])


def balanced_accuracy(y, logits):
    return np.mean([np.mean(logits[y == k].argmax(axis=1) == k) for k in np.unique(y)])


def accuracy(y, logits):
    return np.mean(logits.argmax(axis=1) == y)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("score", [accuracy, balanced_accuracy, auc])
def test_classification(quick, tmp_path, classes, score):
    (data, given), column = make_data(tmp_path, classes), f"test_{score.__name__}"
    settings = {"data.path": str(data), "rounds": 2, "eval.metric": score.__name__}
    run = quick(settings, memory.devices(data, None, None, None))
    (kernel, bias), y, last = saved_weights(run), given["y_test"], table(run, "rounds")[-1]
    logits, bound = given["x_test"] @ kernel + bias, float(last.get("test_auc_bound", 0))
    assert abs(float(last[column]) - score(y, logits)) <= bound + 1e-12 < 0.002
    own = given["user_test"] == "b"
    assert float(table(run, "users")[1][column]) == pytest.approx(score(y[own], logits[own]))
    commonest = np.eye(classes)[[np.bincount(given["y_train"]).argmax()] * len(y)]
    assert record(run)["guess"] == pytest.approx(score(y, commonest))
    assert timeless(quick(settings), "rounds") == timeless(run, "rounds")


@pytest.mark.parametrize("engine", ["quick", "train"])
def test_regression_is_gradient_descent_on_the_squared_error(request, tmp_path, engine):
    # Full batches of up to 32 samples share one compiled step.
    data, given = make_data(tmp_path, 0, SIZES | {"b": 30, "c": 9})
    runner = request.getfixturevalue(engine)
    settings = {"data.path": str(data), "algorithm.name": "fedsgd", "eval.metric": "mae"}
    w = np.concatenate([part.ravel() for part in saved_weights(runner(settings | {"rounds": 0}))])
    x, y = given["x_train"].astype(float), given["y_train"]
    train, test = (
        np.c_[(each - x.mean(0)) / x.std(0), np.ones(len(y))] for each in (x, given["x_test"])
    )
    for _ in range(5):
        w = w - 0.1 * 2 * train.T @ (train @ w - (y - y.mean()) / y.std()) / len(y)
    run = runner(settings | {"rounds": 5})
    errors, last = test @ w * y.std() + y.mean() - given["y_test"], table(run, "rounds")[-1]
    assert float(last["test_rmse"]) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert float(last["test_mae"]) == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert record(run)["guess"] == pytest.approx(np.abs(given["y_test"] - y.mean()).mean(), 1e-5)
    assert last["test_accuracy"] == ""


def test_a_run_stops_when_an_error_is_low_enough_and_replays(quick, tmp_path):
    data, _ = make_data(tmp_path, 0)
    settings = {"data.path": str(data), "rounds": 8, "train.lr": 0.005, "eval.metric": "rmse"}
    settings |= {"eval.every": 1, "eval.validation": 0.2}
    errors = [float(row["validation_rmse"]) for row in table(quick(settings), "rounds")]
    assert errors == sorted(errors, reverse=True)
    run = quick(settings | {"stop.target": errors[3], "stop.patience": 1})
    assert (record(run)["stopped"], record(run)["rounds_done"]) == ("target", 4)
    assert memory.replays_exactly(run)


@pytest.mark.usefixtures("without_keras")
def test_regression_over_grpc_has_the_bytes_of_one_process(quick, tmp_path):
    settings = {"data.path": str(make_data(tmp_path, 0)[0]), "rounds": 3, "eval.validation": 0.2}
    run, alone = fedpace.run(settings, out=tmp_path / "run", on="cluster", nodes=2), quick(settings)
    assert timeless(run.path, "rounds") == timeless(alone, "rounds")
    assert record(run.path)["guess"] == record(alone)["guess"]


def test_a_run_with_more_columns_resumes(quick, tmp_path):
    data, _ = make_data(tmp_path, 2)
    settings = {"data.path": str(data), "rounds": 4, "eval.every": 2, "eval.metric": "auc"}

    def interrupt(transport, node, question, answer):
        if getattr(question.content, "round", 0) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        memory.start(tmp_path / "run", settings, None, interrupt)
    run = memory.finish(memory.RunFolder(tmp_path / "run"))
    assert timeless(run, "rounds") == timeless(quick(settings), "rounds")


def test_a_metric_of_another_task_is_refused(quick):
    with pytest.raises(InputError, match=r"rmse does not apply.*Choose from accuracy"):
        quick({"eval.metric": "rmse"})
