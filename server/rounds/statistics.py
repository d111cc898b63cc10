"""A model of each width, with BatchNorm statistics of its own.

A channel's mean and variance depend on how wide the layers before it are, so the moving statistics
that users of several widths return fit no width. They are estimated again on some users' data, as
in HeteroFL's static BatchNorm.
"""

from collections.abc import Sequence

import numpy as np

from fedpace.common.model.weights import Weights, all_finite, layout
from fedpace.common.protocol.evaluation import StatisticsRequest
from fedpace.common.protocol.messages import Padding, Request, Response
from fedpace.common.protocol.training import (
    FEWEST_FOR_BATCHNORM,
    TrainRequest,
    examples_seen,
    padded_rows,
    steps_per_epoch,
)
from fedpace.common.seeding import stream
from fedpace.server.aggregation.means import WeightedMean
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRequest, Query
from fedpace.server.state import ServerState
from fedpace.server.trips import plan_trips

USERS, BATCHES = 30, 10


def statistics_users(federation: Federation, state: ServerState) -> list[str]:
    """Return the users on whose data the statistics are estimated now, if they need to be."""
    submodels, population = federation.submodels, federation.population
    assert submodels
    has_statistics = any(array.momentum is not None for array in submodels.structure.arrays)
    if not (has_statistics and min(submodels.trained(state), default=1) < 1):
        return []
    fewest = FEWEST_FOR_BATCHNORM if population.model.needs_large_batches else 1
    users = [user for user, size in population.sizes.items() if size >= fewest]
    rng = stream(federation.config.seed, "statistics")
    drawn = (
        users[index] for index in rng.choice(len(users), min(USERS, len(users)), replace=False)
    )
    return [user for user in drawn if not federation.nodes.absence(population.shard_of[user])]


def model_at(
    federation: Federation, state: ServerState, width: float, users: Sequence[str]
) -> Query[Weights]:
    """Return the weights of the model of that width, with its statistics on those users' data."""
    submodels, config, population = federation.submodels, federation.config, federation.population
    assert submodels
    weights, others = (
        submodels.leading(width).extract(state.weights),
        submodels.structure.trainable.others,
    )
    present = [user for user in users if not federation.nodes.absence(population.shard_of[user])]
    momenta = {
        position: array.momentum
        for position, array in enumerate(submodels.structure.arrays)
        if array.momentum is not None and array.momentum < 1
    }
    if not (present and momenta):
        return weights
    start = [np.zeros_like(a) if at in momenta else a for at, a in enumerate(weights)]
    tasks = [
        TrainRequest.of(
            config,
            population.spec.at(width),
            round=0,
            user=plan.user,
            steps=min(BATCHES, steps_per_epoch(plan.samples, plan.batch_size)),
            batch_size=plan.batch_size,
            lr=0,
            # The same kind of step as the trips take, which is compiled already.
            mu=config.algorithm.mu,
            class_weights=population.class_weights,
            padding=Padding(rows=padded_rows(config.train.batch_size, plan.samples)),
        )
        for plan in plan_trips(config, 0, present, population.sizes)
    ]
    replies = yield [
        NodeRequest(
            population.shard_of[task.user],
            Request(StatisticsRequest(like=task), start),
            config.nodes.timeout,
        )
        for task in tasks
    ]
    mean, positions = WeightedMean(), submodels.structure.trainable.other_positions
    for task, (_, body, _) in zip(tasks, replies, strict=True):
        if (
            isinstance(body, Response)
            and layout(body.arrays) == layout(others(start))
            and all_finite(body.arrays)
        ):
            found = dict(zip(positions, body.arrays, strict=True))
            # A moving mean that starts from 0 falls short by this factor.
            arrays = [found[at] / (1 - momentum**task.steps) for at, momentum in momenta.items()]
            mean.add_arrays(
                arrays, examples_seen(task.steps, population.sizes[task.user], task.batch_size)
            )
    for position, array in zip(momenta, mean.result(), strict=False):
        weights[position] = array.astype(weights[position].dtype)
    return weights
