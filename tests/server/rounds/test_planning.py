from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpace.common.config.settings import to_config
from fedpace.server.algorithms.aggregates import Mean
from fedpace.server.nodes.sharding import deal
from fedpace.server.rounds.inspection import Returned
from fedpace.server.schedules.synchronous import in_summing_order
from fedpace.server.selection.sampling import Uniform
from fedpace.server.storage.arrays import SpillBuffer
from fedpace.server.timing.base import plan_jobs
from fedpace.server.timing.drawn import Drawn

SIZES = {f"u{n:02d}": 15 + 7 * n for n in range(40)}
seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)


def plan(number=1, sizes=SIZES, **keys):
    config = to_config({key.replace("__", "."): value for key, value in keys.items()})
    selector = Uniform(config)
    selector.round, selector.turn = number, 0
    jobs = plan_jobs(config, number, selector.select(sorted(sizes), min(10, len(sizes))), sizes)
    return [allotment.expected for allotment in Drawn(config, None).allot(jobs)]


def stragglers(trips):
    return {trip.job.user: trip.steps for trip in trips if trip.steps < trip.job.steps_planned}


@seeded
@given(st.integers(0, 99), st.integers(1, 99), st.integers(0, 10))
def test_drawn_stragglers_are_the_same_for_every_algorithm(seed, number, tenths):
    keys = {"seed": seed, "stragglers__share": tenths / 10, "train__batch_size": 10}
    trips = plan(number, algorithm__name="fedavg", **keys)
    assert trips == plan(number, algorithm__name="fedprox", algorithm__mu=1, train__lr=9, **keys)
    assert len({trip.job.user for trip in trips}) == 10
    assert len(stragglers(trips)) == tenths
    assert all(steps > 0 for steps in stragglers(trips).values())
    everyone = stragglers(plan(number, **keys | {"stragglers__share": 1}))
    assert stragglers(trips).items() <= everyone.items()


def test_partial_work_spans_its_whole_range():
    def drawn(samples, **keys):
        rounds = (plan(n, {"a": samples}, stragglers__share=1, **keys) for n in range(100))
        return {trips[0].steps for trips in rounds}

    assert drawn(70) == {1, 2, 3}
    assert drawn(20) == {0}
    assert drawn(50, train__epochs=4, stragglers__unit="epoch") == {3, 6, 9}


def test_cohorts_are_uniform_and_follow_the_seed():
    turns = Counter(trip.job.user for number in range(400) for trip in plan(number))
    # Binomial(400, 1/4) has mean 100 and standard deviation 8.7.
    assert turns.keys() == SIZES.keys() and all(65 < count < 135 for count in turns.values())
    assert plan(seed=1) != plan(seed=2)


@seeded
@given(st.permutations(range(4)))
def test_the_mean_does_not_depend_on_arrival(order):
    # In any other order than this one, the 1s are absorbed differently.
    values = [2.0**60, 1.0, -(2.0**60), 1.0]
    mean = Mean()
    arrivals = ((place, Returned(None, arrays=[np.float32([values[place]])])) for place in order)
    for returned in in_summing_order(arrivals, SpillBuffer(Path())):
        mean.add(returned.arrays, 1)
    assert mean.result()[0].tolist() == [0.25]


@seeded
@given(st.lists(st.sets(st.sampled_from("abcdefghij")), min_size=1, max_size=5), st.integers(0, 9))
def test_each_user_is_dealt_once_and_to_a_holder(holdings, seed):
    hands = deal([sorted(held) for held in holdings], seed)
    assert sorted(user for hand in hands for user in hand) == sorted(set().union(*holdings))
    assert all(set(hand) <= held for hand, held in zip(hands, holdings, strict=True))


def test_one_file_is_dealt_evenly():
    assert sorted(map(len, deal([list(SIZES)] * 3, 0))) == [13, 13, 14]
