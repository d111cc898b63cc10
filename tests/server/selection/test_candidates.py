"""Drawing by trial gives each user the chance that a draw from the whole list would."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from fedpace.common.seeding import stream
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.timing.availability import AvailabilityMask

USERS = [f"{number:03}" for number in range(300)]


def pool(chance, is_free=None, number=1):
    return CandidatePool(
        USERS, AvailabilityMask(0, number, 0, np.full(300, chance), None), is_free, True
    )


def test_one_user_is_there_exactly_if_the_list_has_it():
    expected = [
        user
        for user, lot in zip(USERS, stream(0, "availability", 1).random(300), strict=True)
        if lot < 0.3
    ]
    there = pool(0.3)
    shuffled = np.random.default_rng(0).permutation(USERS).tolist()
    assert sorted(user for user in shuffled if user in there) == there.listed == expected
    assert "stranger" not in there and there.at_most(1000) == len(expected)


@pytest.mark.parametrize("trials", [2000, 6])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_chances_are_those_of_numpys_draw(monkeypatch, trials, is_weighted):
    monkeypatch.setattr("fedpace.server.selection.candidates.TRIALS", trials)
    monkeypatch.setattr("fedpace.server.selection.candidates.TRIALS_PER_USER", 0)
    there, rng = pool(0.1, lambda user: int(user) % 3 > 0), np.random.default_rng(0)
    weights = 1 + is_weighted * (np.arange(300) % 5)
    totals = weights.cumsum() if is_weighted else None
    draws = [there.sample(rng, 2, totals) for _ in range(1500)]
    assert all(len(set(drawn)) == 2 for drawn in draws)
    counts = Counter(user for drawn in draws for user in drawn)
    assert sorted(counts) == there.listed
    first = weights[list(map(int, there.listed))] / weights[list(map(int, there.listed))].sum()
    odds = first / (1 - first)
    chances = first * (1 + odds.sum() - odds)
    assert chisquare([counts[user] for user in there.listed], 1500 * chances).pvalue > 0.01


def test_chance_alone_leaves_somebody():
    there = pool(1e-9)
    assert there.at_most(5) == 1
    (drawn,) = there.sample(np.random.default_rng(0), 1)
    assert drawn in there and int(drawn) == stream(0, "availability", 1).random(300).argmin()
