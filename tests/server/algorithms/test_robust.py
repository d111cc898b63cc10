"""Krum and faulty users, against plain NumPy."""

from unittest.mock import patch

import numpy as np
import pytest

from tests.support import reference, toy
from tests.support.helpers import table


def faulty_in(run):
    return {
        row["user"].removeprefix("'") for row in table(run, "ledger") if "faulty" in row["note"]
    }


@pytest.fixture(scope="module")
def start(quick, toy_data):
    return reference.weights_of(quick(toy.settings(toy_data, rounds=0)))


@pytest.mark.parametrize("keep", [1, 3])
def test_krum_takes_the_updates_nearest_to_their_neighbours(quick, toy_data, start, keep):
    keys = {"algorithm__aggregate": "krum", "algorithm__krum_keep": keep, "train__steps": 3}
    run = quick(toy.settings(toy_data, faults__share=0.2, faults__kind="scaled_update", **keys))
    w, (bad,) = start, faulty_in(run)
    for number, cohort in reference.cohorts(run):
        changes = reference.changes(w, number, cohort)
        changes[bad] = -10 * changes[bad]
        # With 5 updates and one fault, each has two neighbours.
        scores = {
            user: sum(sorted(np.sum((ours - other) ** 2) for other in changes.values())[1:3])
            for user, ours in changes.items()
        }
        best = sorted(scores, key=scores.get)[:keep]
        assert bad not in best
        w = w + np.mean([changes[user] for user in best], axis=0)
    reference.assert_reached(run, w)


def test_faulty_users_train_on_flipped_labels_and_follow_the_seed(quick, toy_data, start):
    run = quick(settings := toy.settings(toy_data, faults__share=0.4))
    bad, w = faulty_in(run), start
    flipped = {user: [(toy.USERS[user][0][0], 2 - toy.USERS[user][0][1])] for user in bad}
    with patch.dict(toy.USERS, flipped):
        for number, cohort in reference.cohorts(run):
            w = w + reference.mean(reference.changes(w, number, cohort))
    reference.assert_reached(run, w)
    others = [faulty_in(quick(settings | {"seed": seed})) for seed in (1, 2)]
    assert [len(each) for each in (bad, *others)] == [2, 2, 2] and others != [bad, bad]


def test_robust_aggregates_survive_what_ruins_the_mean(quick):
    settings = {"rounds": 15, "faults.share": 0.2, "faults.kind": "scaled_update", "train.steps": 5}
    settings |= {"train.lr": 0.01, "train.clients_per_round": 30, "algorithm.weighting": "uniform"}

    def losses(**keys):
        rows = table(quick(settings | {f"algorithm.{k}": v for k, v in keys.items()}), "rounds")
        return float(rows[-1]["test_loss"]) / float(rows[0]["test_loss"])

    robust = losses(aggregate="median"), losses(aggregate="krum", krum_keep=20)
    assert max(*robust, losses(aggregate="trimmed_mean", trim=0.2)) < 1 < losses()
