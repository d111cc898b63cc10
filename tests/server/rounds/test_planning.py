from collections import Counter
from itertools import permutations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpace.common.config.settings import to_config
from fedpace.common.protocol.messages import Response
from fedpace.common.protocol.training import TrainRequest
from fedpace.server.nodes.sharding import users_by_node
from fedpace.server.selection.sampling import Uniform
from fedpace.server.timing.models import RandomStragglers, Untimed, share_of_cohort
from fedpace.server.trips import plan_trips
from tests.support import memory, toy
from tests.support.helpers import saved_weights, table

SIZES = {f"u{n:02d}": 15 + 7 * n for n in range(40)}
seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)


def plan(number=1, sizes=SIZES, **keys):
    config = to_config({key.replace("__", "."): value for key, value in keys.items()})
    selector = Uniform(config)
    selector.round, selector.turn = number, 0
    plans = plan_trips(config, number, selector.select(sorted(sizes), min(10, len(sizes))), sizes)
    return RandomStragglers(config, Untimed(config, None), share_of_cohort).plan(plans)


def stragglers(trips):
    return {trip.plan.user: trip.steps for trip in trips if trip.steps < trip.plan.steps_planned}


@seeded
@given(st.integers(0, 99), st.integers(1, 99), st.integers(0, 10))
def test_drawn_stragglers_are_the_same_for_every_algorithm(seed, number, tenths):
    keys = {"seed": seed, "stragglers__share": tenths / 10, "train__batch_size": 10}
    trips = plan(number, algorithm__name="fedavg", **keys)
    other = plan(number, algorithm__name="fedprox", algorithm__mu=1, train__lr=9, **keys)
    assert [(t.plan.user, t.steps) for t in trips] == [(t.plan.user, t.steps) for t in other]
    assert len({trip.plan.user for trip in trips}) == 10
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
    turns = Counter(trip.plan.user for number in range(400) for trip in plan(number))
    # Binomial(400, 1/4) has mean 100 and standard deviation 8.7.
    assert turns.keys() == SIZES.keys() and all(65 < count < 135 for count in turns.values())
    assert plan(seed=1) != plan(seed=2)


def test_the_mean_does_not_depend_on_arrival(quick, tmp_path):
    # In any other order than this one, the 1s are absorbed differently.
    values = dict(zip("abcd", [2.0**60, 1.0, -(2.0**60), 1.0], strict=True))
    data = {user: toy.write(tmp_path / user, {user: toy.USERS["one"]}) for user in values}
    nodes = [memory.node(folder, user, is_device=True) for user, folder in data.items()]
    for order in permutations(values):

        def meddle(transport, node, request, response, order=order):
            if isinstance(request.content, TrainRequest):
                transport.clock.sleep(order.index(node.name))
                bias = np.full(3, values[node.name], np.float32)
                return Response(response.content, [response.arrays[0], bias])

        run = quick({"rounds": 1}, nodes, meddle)
        rows = sorted(table(run, "ledger"), key=lambda row: float(row["transfer_seconds"]))
        assert tuple(row["user"] for row in rows) == order
        assert saved_weights(run)[1].tolist() == [0.25] * 3


@seeded
@given(st.lists(st.sets(st.sampled_from("abcdefghij")), min_size=1, max_size=5), st.integers(0, 9))
def test_each_user_is_assigned_once_and_to_a_holder(holdings, seed):
    shards = users_by_node([sorted(held) for held in holdings], seed)
    assert sorted(user for shard in shards for user in shard) == sorted(set().union(*holdings))
    assert all(set(shard) <= held for shard, held in zip(shards, holdings, strict=True))


def test_one_file_is_assigned_evenly():
    assert sorted(map(len, users_by_node([list(SIZES)] * 3, 0))) == [13, 13, 14]
