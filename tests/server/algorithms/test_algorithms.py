"""Each algorithm against its paper's equations, with unequal steps."""

import itertools

import numpy as np
import pytest
from scipy.stats import trim_mean

from fedpace.common.protocol.messages import MALFORMED
from fedpace.common.protocol.training import LossRequest
from tests.support import memory, toy
from tests.support.helpers import on_both_engines, table
from tests.support.reference import (
    LR,
    SIZES,
    assert_reached,
    changes,
    cohorts,
    local,
    loss,
    mean,
)

pytestmark = pytest.mark.also_on_jax


def test_fedavgm(uneven, start):
    run = uneven(algorithm__name="fedavgm", algorithm__server_lr=0.5)
    w, velocity = start, 0
    for number, cohort in cohorts(run):
        velocity = 0.9 * velocity + mean(changes(w, number, cohort))
        w = w + 0.5 * velocity
    assert len({steps for _, cohort in cohorts(run) for steps in cohort.values()}) > 4
    assert_reached(run, w)


@pytest.mark.parametrize(
    ("name", "eta", "beta1", "second_moment"),
    [
        ("fedadam", 0.01, 0.9, lambda v, d: 0.99 * v + 0.01 * d**2),
        ("fedyogi", 0.01, 0.9, lambda v, d: v - 0.01 * d**2 * np.sign(v - d**2)),
        ("fedadagrad", 0.1, 0, lambda v, d: v + d**2),
    ],
)
def test_adaptive_servers(uneven, start, name, eta, beta1, second_moment):
    run, w, m, v = uneven(algorithm__name=name), start, 0, 0.001**2
    for number, cohort in cohorts(run):
        delta = mean(changes(w, number, cohort))
        m, v = beta1 * m + (1 - beta1) * delta, second_moment(v, delta)
        w = w + eta * m / (np.sqrt(v) + 0.001)
    assert_reached(run, w)


def test_a_server_step_leaves_batchnorm_statistics_to_the_mean(train, toy_data):
    settings = toy.settings(toy_data, rounds=1, model__name=toy.model("normalising"))
    plain, adam = (
        np.load(train(settings | {"algorithm.name": name}) / "checkpoint.npz")
        for name in ("fedavg", "fedadam")
    )
    same = [np.array_equal(plain[f"arr_{index}"], adam[f"arr_{index}"]) for index in range(6)]
    assert same == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("mu", "rho", "norm"),
    [
        (0, 0, lambda t: t),
        (0, 0.5, lambda t: (t - 0.5 * (1 - 0.5**t) / 0.5) / 0.5),
        (2, 0, lambda t: (1 - (1 - 2 * LR) ** t) / (2 * LR)),
    ],
)
@on_both_engines
def test_fednova(uneven, start, mu, rho, norm):
    run, w = uneven(algorithm__name="fednova", algorithm__mu=mu, train__momentum=rho), start
    for number, cohort in cohorts(run):
        deltas = changes(w, number, cohort, mu=mu, momentum=rho)
        norms = {user: norm(steps) for user, steps in cohort.items()}
        # The authors' code counts the raw steps where there is a mu.
        w = w + mean(cohort if mu else norms) * mean(
            {user: deltas[user] / norms[user] for user in cohort}
        )
    assert_reached(run, w)


@pytest.mark.parametrize("weighting", ["uniform", "samples"])
@on_both_engines
def test_scaffold(uneven, start, weighting):
    run, w = uneven(algorithm__name="scaffold", algorithm__weighting=weighting), start
    variates = dict.fromkeys(SIZES, np.zeros(15))
    average = mean if weighting == "samples" else lambda d: np.mean(list(d.values()), axis=0)
    for number, cohort in cohorts(run):
        c = average(variates)
        ends = {u: local(w, number, u, k, shift=c - variates[u]) for u, k in cohort.items()}
        variates |= {u: variates[u] - c + (w - ends[u]) / (k * LR) for u, k in cohort.items()}
        w = average(ends)
    assert_reached(run, w, atol=2e-5)
    assert len(list((run / "user-states").iterdir())) == len(SIZES)
    assert {(r["bytes_down"], r["bytes_up"]) for r in table(run, "rounds")} == {("480", "240")}


def test_adaptive_mu(uneven, start):
    settings = {"rounds": 40, "train__clients_per_round": 4, "stragglers__share": 0}
    run = uneven(algorithm__mu=0.3, algorithm__mu_rule="adaptive", **settings)
    w, tenths, falls, losses = start, 3, 0, []
    for (number, cohort), row in zip(cohorts(run), table(run, "rounds"), strict=True):
        assert float(row["mu"]) == tenths / 10
        w = w + mean(changes(w, number, cohort, mu=tenths / 10))
        losses.append(mean({user: loss(w, user) for user in SIZES}))
        assert float(row["panel_loss"]) == pytest.approx(losses[-1], rel=1e-5)
        if len(losses) > 1 and losses[-1] > losses[-2]:
            tenths, falls = min(10, tenths + 1), 0
        elif len(losses) > 1 and (falls := falls + 1) == 5:
            tenths, falls = max(0, tenths - 1), 0
    moves = np.diff([float(row["mu"]) for row in table(run, "rounds")])
    assert moves.min() < 0 < moves.max()
    assert_reached(run, w)


def test_an_adaptive_mu_stands_still_without_everyones_loss_and_replays(quick, toy_data):
    asked = itertools.count()

    def meddle(transport, node, request, response):
        is_hit = isinstance(request.content, LossRequest) and next(asked) in (11, 17)
        return MALFORMED if is_hit else None

    keys = toy.settings(toy_data, rounds=8, algorithm__mu_rule="adaptive", train__lr=2)
    run = quick(keys, memory.devices(toy_data, None, None), meddle)
    rows = table(run, "rounds")
    assert [row["round"] for row in rows if not row["panel_loss"]] == ["3", "4"]
    assert rows[2]["mu"] == rows[3]["mu"] == rows[4]["mu"] != rows[-1]["mu"]
    assert memory.replays_exactly(run)


@pytest.mark.parametrize("users", [4, 5])
@pytest.mark.parametrize(
    ("settings", "combine"),
    [
        ({"algorithm__aggregate": "median"}, lambda rows: np.median(rows, axis=0)),
        (
            {"algorithm__aggregate": "trimmed_mean", "algorithm__trim": 0.2},
            lambda rows: trim_mean(rows, 0.2),
        ),
    ],
)
def test_robust_aggregates(uneven, start, settings, combine, users):
    run, w = uneven(train__clients_per_round=users, **settings), start
    for number, cohort in cohorts(run):
        w = w + combine(np.array(list(changes(w, number, cohort).values())))
    assert_reached(run, w)


@on_both_engines
def test_every_local_term_at_once(uneven, start):
    run = uneven(train__momentum=0.8, train__weight_decay=0.1, train__clip=1.5, algorithm__mu=1)
    w = start
    for number, cohort in cohorts(run):
        w = w + mean(changes(w, number, cohort, momentum=0.8, decay=0.1, clip=1.5, mu=1))
    assert_reached(run, w)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("exponential", [1, 0.5, 0.25, 0.125, 0.0625]),
        ("step", [1, 1, 0.25, 0.25, 0.0625]),
        ("cosine", [1, 0.625, 0.25, 0.25, 0.25]),
    ],
)
def test_schedules(uneven, start, schedule, shares):
    run = uneven(train__lr_schedule=schedule, train__lr_decay=0.25, train__lr_decay_rounds=2)
    w = start
    for number, cohort in cohorts(run):
        w = w + mean(changes(w, number, cohort, lr=LR * shares[number - 1]))
    assert_reached(run, w)


@on_both_engines
def test_the_manuals_own_algorithm_is_feddyn(uneven, start, feddyn):
    alpha = 0.3
    run = uneven(
        algorithm__name=feddyn, algorithm__weighting="uniform", algorithm__options__alpha=alpha
    )
    w, h, gradients = start, 0, dict.fromkeys(SIZES, 0)
    for number, cohort in cohorts(run):
        ends = {u: local(w, number, u, k, mu=alpha, shift=-gradients[u]) for u, k in cohort.items()}
        gradients |= {u: gradients[u] - alpha * (ends[u] - w) for u in cohort}
        h = h - alpha * sum(end - w for end in ends.values()) / len(SIZES)
        w = np.mean(list(ends.values()), axis=0) - h / alpha
    assert_reached(run, w, atol=2e-5)
