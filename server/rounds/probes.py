"""Asking users for a model's loss or gradient, apart from their training."""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Weights, layout
from fedpace.common.protocol.evaluation import GradientRequest
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.protocol.training import Loss, LossRequest, steps_per_epoch
from fedpace.common.secure.totals import real
from fedpace.server.aggregation.means import WeightedMean
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import BackgroundQuery, NodeRequest, Query
from fedpace.server.rounds.sums import secure_sum
from fedpace.server.state import ServerState
from fedpace.server.timing.fleet import FORWARD_SPEEDUP
from fedpace.server.trips import TripPlan, plan_trips

# Gradients in memory at once.
GRADIENTS_AT_ONCE = 16


class Losses(NamedTuple):
    """What candidates answered."""

    by_user: dict[str, float]
    seconds: float
    """How long the server waited for the last of them, as they work side by side."""


def candidate_losses(
    federation: Federation, state: ServerState, users: list[str], samples: int | None, clock: float
) -> Query[Losses]:
    """Ask users whose nodes are there for their loss, at what that costs their devices."""
    config, population, waits = federation.config, federation.population, [0.0]
    sizes = {user: min(population.sizes[user], samples or 10**18) for user in users}
    plans = [
        replace(
            plan,
            steps_planned=steps_per_epoch(plan.samples, plan.batch_size),
            bytes_down=population.model_bytes,
            start=clock,
        )
        for plan in plan_trips(config, state.round + 1, users, sizes)
    ]
    if federation.fleet:
        trips = federation.fleet.trips(plans, is_probe=True)
        waits += [trip.wait for trip in trips]
        plans = [trip.plan for trip in trips if trip.status == "complete"]
    losses, delays = yield from _losses(federation, state, plans)
    if not federation.fleet:
        waits += [delay or plan.deadline or 0 for delay, plan in zip(delays, plans, strict=True)]
    return Losses({user: losses[user] for user in users if user in losses}, max(waits))


class Observation(NamedTuple):
    """The losses that the algorithm's parts asked for."""

    losses: dict[str, float]
    """The mean loss of each part's users, by the part's name."""
    round: int
    """The round after which they were asked."""


class Prober:
    """Answers the `probes` of the algorithm's parts after each step, and waits for the users."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation

    def probe(
        self, state: ServerState, wanted: dict[str, list[str]]
    ) -> tuple[ServerState, Observation | None]:
        """Return what the parts can observe after the step that led to `state`, if anything."""
        self._federation.nodes.refresh()
        return state, self._federation.nodes.run(self._query(state, wanted))

    def _query(self, state: ServerState, wanted: dict[str, list[str]]) -> Query[Observation | None]:
        population, nodes = self._federation.population, self._federation.nodes
        sizes = {user: population.sizes[user] for users in wanted.values() for user in users}
        if any(nodes.absence(population.shard_of[user]) for user in sizes):
            return None
        plans = [TripPlan(0, user, size, 1, 0) for user, size in sizes.items()]
        if self._federation.config.privacy.secure_aggregation:
            return (yield from self._summed(state, wanted, plans))
        losses, _ = yield from _losses(self._federation, state, plans)
        if len(losses) < len(sizes):
            return None
        means = {
            name: fmean([losses[user] for user in users], [sizes[user] for user in users])
            for name, users in wanted.items()
        }
        return Observation(means, state.round)

    def _summed(
        self, state: ServerState, wanted: dict[str, list[str]], plans: list[TripPlan]
    ) -> Query[Observation | None]:
        # Only the built-in adaptive mu may probe here, so the users are those of one part.
        (name,), requests = wanted, _loss_requests(self._federation, state, plans)
        nodes = len({each.shard for each in requests})
        total, _ = yield from secure_sum(self._federation, requests, 0, fewest_nodes=nodes)
        if not total or total.numbers[0] is None:
            return None
        mean = real(total.numbers[0]) / sum(plan.samples for plan in plans)
        return Observation({name: mean}, state.round)


class BackgroundProber(Prober):
    """Asks without waiting, so that no quick node waits for a slow one. The answers are observed
    after the first step that finds them all in, and then the users are asked again."""

    _asked: BackgroundQuery[Observation | None] | None = None

    @override
    def probe(
        self, state: ServerState, wanted: dict[str, list[str]]
    ) -> tuple[ServerState, Observation | None]:
        if self._asked and not self._asked.advance():
            return state, None
        observation = self._asked.result if self._asked else None
        self._asked = self._federation.nodes.start(self._query(state, wanted))
        return state, observation


def _loss_requests(
    federation: Federation, state: ServerState, plans: list[TripPlan]
) -> list[NodeRequest]:
    config, population, requests = federation.config, federation.population, []
    store = federation.client_states(state)
    # Under Ditto it is still the shared model whose training is in question.
    names = [PERSONAL_WEIGHTS] if config.algorithm.passes == 1 else []
    for plan in plans:
        content = LossRequest(
            model=population.spec,
            seed=config.seed,
            round=plan.round,
            user=plan.user,
            validation=config.eval.validation,
            samples=plan.samples,
            steps=plan.steps_planned / FORWARD_SPEEDUP,
            stored=store.on_node([plan.user]) if names and population.keeps_state else None,
        )
        personal = store.get(plan.user, names)
        if config.algorithm.is_asynchronous:
            # Read now, since a checkpoint may delete this version while the request is queued.
            personal = dict(personal)
        request = Request(content, state.weights, client_state=personal)
        requests.append(
            NodeRequest(population.shard_of[plan.user], request, federation.timing.timeout())
        )
    return requests


def _losses(
    federation: Federation, state: ServerState, plans: list[TripPlan]
) -> Query[tuple[dict[str, float], list[float | None]]]:
    """Return the losses of the users who give one, and how long each reply took."""
    replies, losses = (yield _loss_requests(federation, state, plans)), {}
    for plan, reply in zip(plans, replies, strict=True):
        loss = reply.body.content if isinstance(reply.body, Response) else None
        if isinstance(loss, Loss) and math.isfinite(loss.mean):
            losses[plan.user] = loss.mean
    return losses, [reply.seconds for reply in replies]


def dissimilarity(federation: Federation, weights: Weights) -> Query[float | None]:
    """Return the mean of |g_k - g|^2, where g is the size-weighted mean of users' full gradients
    g_k (Li et al. 2020, arXiv:1812.06127), or None unless every user answers."""
    config, population = federation.config, federation.population
    everyone, weighted, plain, squares = population.trainable, WeightedMean(), WeightedMean(), 0.0
    expected = [((population.model.trainable.size,), np.dtype(np.float32).str)]
    content = GradientRequest(
        model=population.spec,
        seed=config.seed,
        users=[],
        validation=config.eval.validation,
        class_weights=population.class_weights,
    )
    for start in range(0, len(everyone), GRADIENTS_AT_ONCE):
        users = everyone[start : start + GRADIENTS_AT_ONCE]
        if any(federation.nodes.absence(population.shard_of[user]) for user in users):
            return None
        replies = yield [
            NodeRequest(
                population.shard_of[user],
                Request(content.model_copy(update={"users": [user]}), weights),
                config.nodes.timeout,
            )
            for user in users
        ]
        for user, (_, body, _) in zip(users, replies, strict=True):
            if not (isinstance(body, Response) and layout(body.arrays) == expected):
                return None
            weighted.add_arrays(body.arrays, population.sizes[user])
            plain.add_arrays(body.arrays, 1)
            squares += np.square(body.arrays[0], dtype=np.float64).sum()
        replies.clear()
    (overall,), (mean,) = weighted.result(), plain.result()
    return max(0.0, float(squares / len(everyone) + (overall * (overall - 2 * mean)).sum()))
