"""Sub-models against plain NumPy, on a network of 4 and 8 hidden units."""

import math
from itertools import groupby

import numpy as np
import pytest

from fedpace.common.seeding import stream
from tests.support import toy
from tests.support.helpers import load_keras, record, saved_weights, table
from tests.support.reference import BATCH, LR, SIZES


def gradients(w, x, y):
    first = np.tanh(x @ w[0] + w[1])
    second = np.tanh(first @ w[2] + w[3])
    exp = np.exp(second @ w[4] + w[5])
    d3 = (exp / exp.sum(axis=1, keepdims=True) - np.eye(3)[y]) / len(y)
    d2 = d3 @ w[4].T * (1 - second**2)
    d1 = d2 @ w[2].T * (1 - first**2)
    return [x.T @ d1, d1.sum(0), first.T @ d2, d2.sum(0), second.T @ d3, d3.sum(0)]


def places(rule, width, number, user):
    rng, kept = stream(0, "channels", number, user, 0), []
    for size in (4, 8):
        count = math.ceil(width * size)
        if rule == "random" and width < 1:
            kept.append(sorted(rng.choice(size, count, replace=False)))
        else:
            kept.append(sorted((np.arange(count) + (number - 1) * (rule == "rolling")) % size))
    a, b = kept
    return [np.ix_(range(4), a), a, np.ix_(a, b), b, np.ix_(b, range(3)), slice(None)]


def local_delta(model, where, number, user, steps, mu):
    start = w = [array[index] for array, index in zip(model, where, strict=True)]
    rng, (x, y) = stream(0, "batches", number, user, 0), toy.USERS[user][0]
    epochs = [rng.permutation(len(y)) for _ in range(steps)]
    for rows in [e[i : i + BATCH] for e in epochs for i in range(0, len(y), BATCH)][:steps]:
        terms = zip(w, gradients(w, x[rows], y[rows]), start, strict=True)
        w = [now - LR * (gradient + mu * (now - first)) for now, gradient, first in terms]
    return [now - first for now, first in zip(w, start, strict=True)]


def expected(run, model, rule, mu=0, step=None, send=lambda user, where, deltas: deltas):
    """The final model. Only each trip's round, user, steps and width come from the ledger."""
    models = {0: [array.astype(float) for array in model]}
    for number, rows in groupby(table(run, "ledger"), lambda row: int(row["round"])):
        model = models[number - 1]
        sums, totals = ([np.zeros(array.shape) for array in model] for _ in range(2))
        for row in (row for row in rows if row["status"] in ("complete", "partial")):
            user, stale = row["user"].removeprefix("'"), int(row["staleness"])
            assert row["repeat"] == "0"
            where = places(rule, float(row["width"]), number - stale, user)
            start = models[number - 1 - stale]
            deltas = local_delta(start, where, number - stale, user, int(row["steps_done"]), mu)
            for at, (index, delta) in enumerate(zip(where, send(user, where, deltas), strict=True)):
                sums[at][index] += SIZES[user] * delta / math.sqrt(1 + stale)
                totals[at][index] += SIZES[user]
        means = [s / np.maximum(t, 1) for s, t in zip(sums, totals, strict=True)]
        means = [step(at, m, totals[at] > 0) for at, m in enumerate(means)] if step else means
        models[number] = [array + mean for array, mean in zip(model, means, strict=True)]
    return models[number]


@pytest.fixture
def start(lab):
    return saved_weights(lab.run(lab.settings(widths={}, rounds=0)))


def assert_reached(run, wanted):
    for found, array in zip(saved_weights(run), wanted, strict=True):
        np.testing.assert_allclose(found, array, atol=2e-5)


@pytest.mark.parametrize("rule", ["nested", "rolling", "random"])
def test_each_weight_is_the_mean_over_those_who_trained_it(lab, start, rule):
    keys = {"algorithm__name": "fedprox", "algorithm__mu": 0.5, "stragglers__deadline": 0.3}
    run = lab.run(lab.settings(submodel__rule=rule, rounds=4, train__clients_per_round=3, **keys))
    assert {"partial", "complete"} == {row["status"] for row in table(run, "ledger")}
    assert_reached(run, expected(run, start, rule, mu=0.5))
    assert lab.replayed(run).first_difference() is None


def test_the_servers_optimiser_leaves_other_weights_and_their_state_alone(lab, start):
    keys = {"algorithm__server": "adam", "train__clients_per_round": 1, "rounds": 8}
    run = lab.run(lab.settings(algorithm__name="fedrolex", **keys))
    first, second = ([np.full(a.shape, value) for a in start] for value in (0.0, 1e-6))

    def adam(at, mean, trained):
        first[at][trained] = 0.9 * first[at][trained] + 0.1 * mean[trained]
        second[at][trained] = 0.99 * second[at][trained] + 0.01 * mean[trained] ** 2
        return trained * 0.01 * first[at] / (np.sqrt(second[at]) + 1e-3)

    assert_reached(run, expected(run, start, "rolling", step=adam))


@pytest.mark.also_on_jax
def test_a_stale_update_goes_to_the_channels_of_its_own_round(lab, start):
    keys = {"algorithm__schedule": "fedbuff", "algorithm__weighting": "samples", "rounds": 6}
    keys |= {"train__clients_per_round": 1, "train__concurrency": 3}
    run = lab.run(lab.settings(algorithm__name="fedrolex", **keys))
    assert any(int(row["staleness"]) and row["width"] != "1.0" for row in table(run, "ledger"))
    assert_reached(run, expected(run, start, "rolling"))


def test_error_feedback_remembers_each_weights_residual_as_the_window_moves(lab, start):
    keys = {"compression__method": "topk", "compression__error_feedback": True, "rounds": 4}
    run = lab.run(lab.settings(algorithm__name="fedrolex", **keys))
    residuals = {user: [np.zeros(array.shape) for array in start] for user in SIZES}

    def send(user, where, deltas):
        owed = [d + r[index] for d, r, index in zip(deltas, residuals[user], where, strict=True)]
        sizes = np.sort(np.abs(np.concatenate([array.ravel() for array in owed])))
        sent = [array * (np.abs(array) >= sizes[-math.ceil(len(sizes) / 10)]) for array in owed]
        for at, index in enumerate(where):
            residuals[user][at][index] = owed[at] - sent[at]
        return sent

    assert_reached(run, expected(run, start, "rolling", send=send))


@pytest.mark.parametrize("keys", [{}, {"algorithm__server": "yogi"}])
def test_full_width_is_fedavg_to_the_byte(lab, keys):
    ample = {"submodel__width": "auto", "submodel__widths": "1,1/2", "stragglers__deadline": 1000}
    plain = lab.run(lab.settings("normalized", algorithm__name="fedavg", **keys))
    for settings in ({"submodel__width": 1}, ample):
        run = lab.run(lab.settings("normalized", {"b": 1}, **keys, **settings))
        assert record(run)["model_sha256"] == record(plain)["model_sha256"]


def test_each_width_is_scored_and_saved_with_its_own_statistics(lab):
    load_keras()
    import keras

    run = lab.run(lab.settings("normalized", train__batch_size="full"))
    users = [user for user, size in SIZES.items() if size >= 4]
    x, y = (np.concatenate([splits[1][part] for splits in toy.USERS.values()]) for part in (0, 1))
    assert sorted(path.name for path in (run / "widths").iterdir()) == [
        "0.25.keras",
        "0.5.keras",
        "1.keras",
    ]
    for width, units in (("0.25", 1), ("0.5", 2), ("1", 4)):
        model = keras.saving.load_model(run / f"widths/{width}.keras")
        w, means, variances = model.get_weights(), [], []
        assert w[6].shape == (units, units)
        for user in users:
            first = toy.USERS[user][0][0] @ w[0] + w[1]
            first = (first - first.mean(0)) / np.sqrt(first.var(0) + 1e-3) * w[2] + w[3]
            second = np.maximum(first, 0) @ w[6] + w[7]
            means, variances = [*means, second.mean(0)], [*variances, second.var(0)]
        for found, values in ((w[10], means), (w[11], variances)):
            wanted = np.average(values, axis=0, weights=[SIZES[user] for user in users])
            np.testing.assert_allclose(found, wanted, atol=1e-4)
        accuracy = np.mean(np.argmax(keras.ops.convert_to_numpy(model(x)), axis=1) == y)
        assert float(table(run, "rounds")[-1][f"test_accuracy_width_{width}"]) == pytest.approx(
            accuracy
        )
    assert lab.replayed(run).run.record.model_sha256 == record(run)["model_sha256"]
