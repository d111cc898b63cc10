from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from common.settings import to_config
from server.aggregation import InOrder, Mean
from server.dealing import deal
from server.planning import plan_round

SIZES = {f"u{n:02d}": 15 + 7 * n for n in range(40)}
seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)


def plan(number=1, sizes=SIZES, **keys):
    config = to_config({key.replace("__", "."): value for key, value in keys.items()})
    return plan_round(config, sizes, sorted(sizes), number)


def stragglers(jobs):
    return {job.user: job.steps_asked for job in jobs if job.steps_asked < job.steps_planned}


@seeded
@given(st.integers(0, 99), st.integers(1, 99), st.integers(0, 10))
def test_drawn_stragglers_are_the_same_for_every_algorithm(seed, number, tenths):
    keys = {"seed": seed, "stragglers__share": tenths / 10, "train__batch_size": 10}
    jobs = plan(number, algorithm__name="fedavg", **keys)
    assert jobs == plan(number, algorithm__name="fedprox", algorithm__mu=1, train__lr=9, **keys)
    assert len({job.user for job in jobs}) == 10
    assert len(stragglers(jobs)) == tenths
    assert all(steps > 0 for steps in stragglers(jobs).values())
    everyone = stragglers(plan(number, **keys | {"stragglers__share": 1}))
    assert stragglers(jobs).items() <= everyone.items()


def test_partial_work_spans_its_whole_range():
    def drawn(samples, **keys):
        rounds = (plan(n, {"a": samples}, stragglers__share=1, **keys) for n in range(100))
        return {jobs[0].steps_asked for jobs in rounds}

    assert drawn(70) == {1, 2, 3}
    assert drawn(20) == {0}
    assert drawn(50, train__epochs=4, stragglers__unit="epoch") == {3, 6, 9}


def test_cohorts_are_uniform_and_follow_the_seed():
    turns = Counter(job.user for number in range(400) for job in plan(number))
    # Binomial(400, 1/4) has mean 100 and standard deviation 8.7.
    assert turns.keys() == SIZES.keys() and all(65 < count < 135 for count in turns.values())
    assert plan(seed=1) != plan(seed=2)


@seeded
@given(st.permutations(range(4)))
def test_the_mean_does_not_depend_on_arrival(order):
    # In any other order than this one, the 1s are absorbed differently.
    values = [2.0**60, 1.0, -(2.0**60), 1.0]
    mean = Mean()
    queue = InOrder(lambda arrays: mean.add(arrays, 1))
    for position in order:
        queue.put(position, [np.float32([values[position]])])
    assert mean.result()[0].tolist() == [0.25]


@seeded
@given(st.lists(st.sets(st.sampled_from("abcdefghij")), min_size=1, max_size=5), st.integers(0, 9))
def test_each_user_is_dealt_once_and_to_a_holder(holdings, seed):
    hands = deal([sorted(held) for held in holdings], seed)
    assert sorted(user for hand in hands for user in hand) == sorted(set().union(*holdings))
    assert all(set(hand) <= held for hand, held in zip(hands, holdings, strict=True))


def test_one_file_is_dealt_evenly():
    assert sorted(map(len, deal([list(SIZES)] * 3, 0))) == [13, 13, 14]
