"""Asking users for the global model's loss before choosing among them, and what that costs."""

import math
from dataclasses import replace
from typing import NamedTuple

from fedpace.common.errors import InputError
from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.protocol.training import Loss, LossRequest, steps_per_epoch
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.rounds.client_state import OnDisk
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import Shelves, UserStates
from fedpace.server.timing.base import TripPlan, awaited, plan_jobs
from fedpace.server.timing.fleet import FORWARD_SPEEDUP


class Poll(NamedTuple):
    losses: dict[str, float]
    reached: int
    """The users who were sent the model."""
    seconds: float


def poll(
    federation: Federation,
    state: ServerState,
    roster: NodeRegistry,
    users: list[str],
    samples: int | None,
    clock: float,
) -> Poll:
    """The users work side by side, and the server waits for the last of them."""
    config, population = federation.config, federation.population
    if config.algorithm.is_asynchronous and federation.is_measured:
        raise InputError(
            "Waiting for candidates' losses would make quick nodes wait for slow ones. Go by the "
            "losses that users last reported (selection.loss=last), or use a fleet's virtual clock."
        )
    users = [user for user in users if not roster.absence(population.slot_of[user])]
    sizes = {user: min(population.sizes[user], samples or 10**18) for user in users}
    jobs = [
        _job(job, population.model_bytes, clock)
        for job in plan_jobs(config, state.round + 1, users, sizes)
    ]
    waits = [0.0]
    if federation.fleet:
        trips = federation.fleet.trips(jobs, polls=True)
        waits += [awaited(config, trip) for trip in trips]
        jobs = [t.job for t in trips if t.status(config) == "complete"]
    deadline = None if federation.fleet else config.stragglers.deadline
    patience = deadline + config.stragglers.grace if deadline else config.nodes.timeout
    losses, delays = ask_for_losses(federation, state, roster, jobs, patience)
    if not federation.fleet:
        waits += [seconds or deadline or 0 for seconds in delays]
    return Poll({user: losses[user] for user in users if user in losses}, len(users), max(waits))


def ask_for_losses(
    federation: Federation,
    state: ServerState,
    roster: NodeRegistry,
    jobs: list[TripPlan],
    patience: float,
) -> tuple[dict[str, float], list[float | None]]:
    """Of those who give one, and how long each reply took."""
    shelf = Shelves(federation.algorithm.user_states, state)[PERSONAL_WEIGHTS]
    requests, losses, delays = [_request(federation, state, shelf, job) for job in jobs], {}, []
    for position, body, seconds in roster.exchange(requests, patience):
        loss = body.content if isinstance(body, Response) else None
        if isinstance(loss, Loss) and math.isfinite(loss.mean):
            losses[jobs[position].user] = loss.mean
        delays.append(seconds)
    return losses, delays


def _job(job: TripPlan, model_bytes: int, clock: float) -> TripPlan:
    batches = steps_per_epoch(job.samples, job.batch_size)
    return replace(job, steps_planned=batches, bytes_down=model_bytes, start=clock)


def _request(
    federation: Federation, state: ServerState, shelf: UserStates, job: TripPlan
) -> NodeRequest:
    task = LossRequest(
        model=federation.population.use,
        seed=federation.config.seed,
        round=job.round,
        user=job.user,
        validation=federation.config.eval.validation,
        samples=job.samples,
        steps=job.steps_planned / FORWARD_SPEEDUP,
    )
    # Under Ditto it is still the shared model whose training is in question.
    is_custom = federation.config.algorithm.passes == 1
    own = OnDisk({PERSONAL_WEIGHTS: (shelf, job.user)} if is_custom else {})
    return NodeRequest(
        federation.population.slot_of[job.user], Request(task, state.weights, client_state=own)
    )
