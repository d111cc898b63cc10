"""DP-FTRL with BLT noise, against dense matrices and published figures."""

from collections import defaultdict
from itertools import combinations

import dp_accounting as dp
import numpy as np
import pytest
from scipy.linalg import toeplitz

from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from fedpace.server.privacy import blt
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_record import Buffers
from tests.support import memory, toy
from tests.support.helpers import command, record, table
from tests.support.reference import assert_reached, changes, cohorts

# From the tests of Google's federated-compute library.
PUBLISHED = Buffers(
    decays=(0.9999999999921, 0.9944453, 0.8985923, 0.4912001),
    scales=(0.0070315, 0.1061381, 0.1898159, 0.1966595),
)
BLT = {"privacy.mechanism": "blt", "privacy.clip": 0.3}


def matrix(buffers, rounds):
    pairs = list(zip(buffers["scales"], buffers["decays"], strict=True))
    column = [1, *(sum(scale * decay**t for scale, decay in pairs) for t in range(rounds - 1))]
    return np.tril(toeplitz(column))


def test_the_published_buffers_give_the_published_zcdp():
    assert blt.sensitivity(PUBLISHED, 100, 50) ** 2 / 2 == pytest.approx(3.172266, abs=1e-5)


def test_the_sensitivity_is_the_worst_of_all_separated_trips():
    dense = matrix(dict(PUBLISHED), 10)
    turns = (t for n in range(1, 5) for t in combinations(range(10), n) if (np.diff(t) >= 3).all())
    worst = max(np.linalg.norm(dense[:, each].sum(axis=1)) for each in turns)
    assert blt.sensitivity(PUBLISHED, 10, 3) == pytest.approx(worst)
    total = np.linalg.norm(np.linalg.inv(dense).sum(axis=0))
    assert blt.noise_in_total(PUBLISHED, 10) == pytest.approx(total)


@pytest.mark.parametrize(("rounds", "separation"), [(1, 1), (100, 12), (2000, 342), (50, 999)])
def test_the_chosen_buffers_beat_the_published_ones(rounds, separation):
    ours, theirs = (
        blt.sensitivity(buffers, rounds, separation) * blt.noise_in_total(buffers, rounds)
        for buffers in (blt.optimise(rounds, separation), PUBLISHED)
    )
    assert ours <= 1.01 * theirs


def test_the_noise_is_the_inverse_matrix_times_the_draws(uneven, start):
    keys = {"privacy.epsilon": 50, "privacy.noise": "seeded", "train.clients_per_round": 2}
    run, w = uneven(rounds=8, **BLT, **keys), start
    facts = record(run)
    dense, multiplier = matrix(facts["calibration"]["buffers"], 8), facts["noise_multiplier"]
    noise = np.linalg.solve(dense, [stream(0, "noise", n).normal(size=15) for n in range(1, 9)])
    for number, cohort in cohorts(run):
        deltas = changes(w, number, cohort).values()
        total = sum(delta * min(1, 0.3 / np.linalg.norm(delta)) for delta in deltas)
        w = w + (total + 0.3 * multiplier * noise[number - 1]) / 2
    assert_reached(run, w)
    exact = dp.get_epsilon_gaussian(multiplier / np.linalg.norm(dense[:, ::2].sum(axis=1)), 1e-5)
    assert 49 < exact <= 50 and facts["privacy"]["epsilon_if_secret"] == pytest.approx(exact)
    assert "with zeros" in facts["privacy"]["relation"]


@pytest.mark.parametrize(
    "keys",
    [
        {"fleet.name": "phones", "fleet.trace": "generated-day-night", "stragglers.deadline": 9},
        {"fleet.devices": [{"step_rate": 1, "availability": 0.2, "dropout": 0.2}]},
        {"fleet.name": "phones", "fleet.over_selection": 0.25, "stop.fleet_seconds": 80},
        {"privacy.secure_aggregation": True, "privacy.separation": 3, "privacy.clip": "auto"},
    ],
)
def test_a_users_trips_stay_apart_on_any_fleet(quick, keys):
    base = {"privacy.epsilon": 4, "privacy.noise": "seeded", "train.clients_per_round": 4}
    run, rounds = quick(BLT | base | {"rounds": 25, "train.steps": 2} | keys), defaultdict(list)
    for row in table(run, "ledger"):
        rounds[row["user"]].append(int(row["round"]))
    wanted = keys.get("privacy.separation", 30 // (5 if "stop.fleet_seconds" in keys else 4))
    assert min(gap for each in rounds.values() for gap in np.diff(each)) == wanted
    assert record(run)["privacy"]["epsilon_if_secret"] <= 4
    assert memory.replays_exactly(run)


def test_a_finished_run_keeps_no_buffers_and_cannot_grow(quick, toy_data):
    run = quick(toy.settings(toy_data) | BLT | {"privacy.noise_multiplier": 9})
    assert not checkpoint.read(run / "checkpoint.npz").parts["noise"].arrays
    assert "chosen for 3 rounds" in command("resume", run, "rounds=9", code=2).stderr


def test_a_separation_that_would_leave_rounds_empty_is_refused(quick):
    with pytest.raises(InputError, match="Set 3 or less"):
        quick(BLT | {"privacy.epsilon": 1, "privacy.separation": 4})
