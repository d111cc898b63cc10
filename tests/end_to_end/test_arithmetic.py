"""Whole runs against the same mathematics in plain NumPy."""

import hashlib
from functools import cache
from itertools import product

import numpy as np
import pytest

from fedpace.common.seeding import stream
from tests.support import toy
from tests.support.helpers import record, saved_weights, table


def softmax(logits):
    exp = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exp / exp.sum(axis=1, keepdims=True)


def linear_gradients(weights, x, y, l2=0.0):
    error = (softmax(x @ weights[0] + weights[1]) - np.eye(3)[y]) / len(y)
    return [x.T @ error + 2 * l2 * weights[0], error.sum(axis=0)]


def embedding_gradients(weights, x, y):
    counts = np.eye(5)[x.astype(int)].mean(axis=1)
    return [counts.T @ (softmax(counts @ weights[0]) - np.eye(3)[y]) / len(y)]


def federate(start, ledger, gradients, mu, weighting="samples", batch=5, lr=0.05):
    """Return the final model, given only who did how many steps and the shuffling stream."""
    model = [w.astype(float) for w in start]
    for round_number in sorted({int(row["round"]) for row in ledger}):
        results, shares = [], []
        for row in ledger:
            if int(row["round"]) != round_number or row["status"] == "dropped":
                continue
            (x, y), steps = toy.USERS[row["user"]][0], int(row["steps_done"])
            rng = stream(0, "batches", round_number, row["user"])
            epochs = [rng.permutation(len(y)) for _ in range(steps)]
            batches = [e[i : i + batch] for e in epochs for i in range(0, len(y), batch)][:steps]
            local = model
            for rows in batches:
                parts = zip(local, gradients(local, x[rows], y[rows]), model, strict=True)
                local = [w - lr * (g + mu * (w - w0)) for w, g, w0 in parts]
            results.append(local)
            shares.append(
                {"samples": len(y), "work": sum(map(len, batches)), "uniform": 1}[weighting]
            )
        model = [np.average(layer, axis=0, weights=shares) for layer in zip(*results, strict=True)]
    return model


def assert_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-6, rtol=1e-5)


@pytest.fixture(scope="module")
def initial(toy_data):
    """A function that returns the weights from which a runner starts a model."""

    @cache
    def weights(runner, name=None):
        model = {"model.name": name} if name else {}
        return saved_weights(runner(toy.settings(toy_data, rounds=0) | model))

    return weights


GRID = list(product([0, 1], ["drop", "keep"], ["samples", "work", "uniform"]))
# The server does the weighting, whatever the engine. So Keras takes each value once.
ON_KERAS = (0, "drop", "samples"), (0, "keep", "work"), (1, "drop", "uniform"), (1, "keep", "work")


@pytest.mark.parametrize(
    ("fixture", "mu", "partial_work", "weighting"),
    [("quick", *case) for case in GRID]
    + [pytest.param("train", *case, marks=pytest.mark.also_on_jax) for case in ON_KERAS],
)
def test_rounds_over_unequal_users(
    request, initial, toy_data, fixture, mu, partial_work, weighting
):
    runner = request.getfixturevalue(fixture)
    start = initial(runner)
    run = runner(
        toy.settings(
            toy_data,
            train__epochs=3,
            stragglers__share=0.4,
            algorithm__mu=mu,
            algorithm__partial_work=partial_work,
            algorithm__weighting=weighting,
        )
    )
    ledger = table(run, "ledger")
    straggled = "partial" if partial_work == "keep" else "dropped"
    assert [row["status"] for row in ledger].count(straggled) == 3 * 2
    for row in ledger:
        row["user"] = row["user"].removeprefix("'")
    assert_close(saved_weights(run), federate(start, ledger, linear_gradients, mu, weighting))


@pytest.mark.parametrize(
    ("function", "gradients"),
    [("embedding", embedding_gradients), ("regularised", lambda *a: linear_gradients(*a, l2=0.05))],
)
def test_custom_models(train, initial, toy_data, function, gradients):
    settings = toy.settings(toy_data, model__name=toy.model(function), algorithm__mu=2)
    start, run = initial(train, toy.model(function)), train(settings)
    ledger = [row | {"user": row["user"].removeprefix("'")} for row in table(run, "ledger")]
    assert_close(saved_weights(run), federate(start, ledger, gradients, mu=2))


@pytest.mark.parametrize(("steps", "expected"), [(1, -0.1), (2, -0.19)])
def test_one_weight_by_hand(train, toy_data, steps, expected):
    settings = toy.settings(toy_data, rounds=1, train__steps=steps, train__lr=0.1, algorithm__mu=1)
    run = train(settings | {"model.name": toy.model("one_weight")})
    assert np.load(run / "checkpoint.npz")["arr_0"] == pytest.approx(expected, abs=1e-7)


def test_fedsgd_is_gradient_descent_on_the_pooled_data(train, initial, toy_data):
    weights = initial(train)
    x, y = (np.concatenate([user[0][i] for user in toy.USERS.values()]) for i in (0, 1))
    for _ in range(3):
        weights = [
            w - 0.05 * g for w, g in zip(weights, linear_gradients(weights, x, y), strict=True)
        ]
    assert_close(saved_weights(train(toy.settings(toy_data, algorithm__name="fedsgd"))), weights)


@pytest.mark.also_on_jax
def test_batchnorm_sees_no_padding(train, toy_data):
    settings = toy.settings(toy_data, rounds=1, train__batch_size=64)
    moving_mean = saved_weights(train(settings | {"model.name": toy.model("normalising")}))[2]
    # Users with under 4 samples leave the moving mean at 0.
    pooled = np.concatenate([x * (len(x) >= 4) for (x, _), _ in toy.USERS.values()])
    assert_close([moving_mean], [pooled.mean(axis=0)])


@pytest.mark.also_on_jax
def test_the_tables_describe_the_saved_model(train, toy_data):
    run = train(toy.settings(toy_data, rounds=5, eval__every=3))
    weights, rounds = saved_weights(run), table(run, "rounds")
    assert [bool(row["test_accuracy"]) for row in rounds] == [True, False, True, False, True]
    x, y = (np.concatenate([user[1][i] for user in toy.USERS.values()]) for i in (0, 1))
    probabilities = softmax(x @ weights[0] + weights[1])
    assert float(rounds[-1]["test_accuracy"]) == np.mean(probabilities.argmax(axis=1) == y)
    loss = -np.log(probabilities[np.arange(len(y)), y]).mean()
    assert float(rounds[-1]["test_loss"]) == pytest.approx(loss, rel=1e-5)
    digest = hashlib.sha256(b"".join(w.tobytes() for w in weights)).hexdigest()
    assert record(run)["model_sha256"] == rounds[-1]["model_sha256"] == digest
    assert int(rounds[0]["bytes_up"]) == int(rounds[0]["bytes_down"]) == 5 * (4 * 3 + 3) * 4
    assert rounds[0]["fleet_seconds"] == ""
    assert "'=few" in {row["user"] for row in table(run, "ledger")}


def test_validation_samples_are_not_trained_on(train, initial, toy_data):
    """A full-batch step on the other samples gives the weights, and the held-out ones the score."""
    settings = toy.settings(toy_data, rounds=1, eval__validation=0.25, algorithm__name="fedsgd")
    start, run = initial(train), train(settings)
    x, y = (np.concatenate([user[0][i] for user in toy.USERS.values()]) for i in (0, 1))
    held_out = np.concatenate(
        [
            stream(0, "validation", user=user).permutation(size) < size // 4
            for user, (size, _) in toy.SIZES.items()
        ]
    )
    assert held_out.sum() == 10 + 3 + 3
    gradients = linear_gradients(start, x[~held_out], y[~held_out])
    kernel, bias = (w - 0.05 * g for w, g in zip(start, gradients, strict=True))
    assert_close(saved_weights(run), [kernel, bias])
    probabilities, (row,) = softmax(x[held_out] @ kernel + bias), table(run, "rounds")
    assert float(row["validation_accuracy"]) == np.mean(probabilities.argmax(axis=1) == y[held_out])
    loss = -np.log(probabilities[np.arange(16), y[held_out]]).mean()
    assert float(row["validation_loss"]) == pytest.approx(loss, rel=1e-5)
    weights = {row["user"]: int(row["weight"]) for row in table(run, "ledger")}
    assert weights == {"é": 31, "b": 9, "c": 9, "'=few": 3, "one": 1}


@pytest.mark.parametrize("weighting", ["samples", "uniform"])
def test_train_loss_is_that_of_each_batch_before_its_step(train, initial, toy_data, weighting):
    """With the model's regulariser and without the proximal term, over accepted users only."""
    keys = {"algorithm__mu": 2, "algorithm__weighting": weighting, "stragglers__share": 0.4}
    settings = toy.settings(toy_data, model__name=toy.model("regularised"), train__epochs=2, **keys)
    start, run = initial(train, toy.model("regularised")), train(settings | {"rounds": 1})
    complete = [row for row in table(run, "ledger") if row["status"] == "complete"]
    accepted = [row["user"].removeprefix("'") for row in complete]
    losses, sizes = [], [toy.SIZES[user][0] for user in accepted]
    for user in accepted:
        (x, y), rng = toy.USERS[user][0], stream(0, "batches", 1, user)
        epochs, local, seen = [rng.permutation(len(y)) for _ in range(2)], start, []
        for rows in [e[i : i + 5] for e in epochs for i in range(0, len(y), 5)]:
            probabilities = softmax(x[rows] @ local[0] + local[1])[np.arange(len(rows)), y[rows]]
            seen += list(-np.log(probabilities) + 0.05 * np.square(local[0]).sum())
            parts = zip(local, linear_gradients(local, x[rows], y[rows], 0.05), start, strict=True)
            local = [w - 0.05 * (g + 2 * (w - w0)) for w, g, w0 in parts]
        losses.append(np.mean(seen))
    expected = np.average(losses, weights=sizes if weighting == "samples" else None)
    assert len(accepted) == 3
    assert float(table(run, "rounds")[0]["train_loss"]) == pytest.approx(expected, rel=1e-5)
