"""Softmax regression on the toy users in plain NumPy, on one vector of 15 weights."""

from itertools import groupby

import numpy as np

from fedpace.common.seeding import stream
from tests.support import toy
from tests.support.helpers import saved_weights, table

LR, BATCH = 0.05, 5
SIZES = {user: len(splits[0][1]) for user, splits in toy.USERS.items() if len(splits[0][1])}


def weights_of(run):
    kernel, bias = saved_weights(run)
    return np.r_[kernel.ravel(), bias].astype(float)


def gradient(w, user, rows=slice(None)):
    x, y = (part[rows] for part in toy.USERS[user][0])
    exp = np.exp(x @ w[:12].reshape(4, 3) + w[12:])
    error = (exp / exp.sum(axis=1, keepdims=True) - np.eye(3)[y]) / len(y)
    return np.r_[(x.T @ error).ravel(), error.sum(axis=0)]


def loss(w, user):
    x, y = toy.USERS[user][0]
    logits = x @ w[:12].reshape(4, 3) + w[12:]
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y])


def local(
    start, number, user, steps, lr=LR, mu=0, momentum=0, decay=0, clip=np.inf, shift=0, repeat=0
):
    rng, size = stream(0, "batches", number, user, repeat), SIZES[user]
    epochs = [rng.permutation(size) for _ in range(steps)]
    w, velocity = start, 0
    for rows in [e[i : i + BATCH] for e in epochs for i in range(0, size, BATCH)][:steps]:
        g = gradient(w, user, rows)
        g = g * min(1, clip / np.linalg.norm(g))
        velocity = momentum * velocity + g + decay * w + mu * (w - start) + shift
        w = w - lr * velocity
    return w


def cohorts(run):
    """Each round's number and its kept users' steps, which is all that comes from the product."""
    for number, rows in groupby(table(run, "ledger"), lambda row: int(row["round"])):
        kept = (row for row in rows if row["status"] in ("complete", "partial"))
        yield number, {row["user"].removeprefix("'"): int(row["steps_done"]) for row in kept}


def changes(w, number, cohort, **solver):
    return {user: local(w, number, user, steps, **solver) - w for user, steps in cohort.items()}


def mean(by_user):
    return np.average(list(by_user.values()), axis=0, weights=[SIZES[user] for user in by_user])


def assert_reached(run, expected, atol=5e-6):
    np.testing.assert_allclose(weights_of(run), expected, atol=atol, rtol=1e-5)
