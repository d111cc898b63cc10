"""From the nodes' replies to how each trip went. Nothing that a node sends is taken on trust."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from common.config import Config
from common.model.resident import Resident
from common.model.weights import Weights
from common.protocol.envelopes import Answer, NoAnswer
from common.protocol.messages import TrainResult, TrainTask
from server.algorithms.merging import NOT_FINITE, FlawError
from server.federation import Federation
from server.nodes.courier import Reply
from server.rounds.plan import Plan
from server.storage.tables import Status
from server.timing.trips import Failure, Trip, cut_surplus

_STATUSES: dict[str, Status] = {
    "raised": "lost",
    "gone": "lost",
    "late": "late",
    "malformed": "rejected",
}


@dataclass(frozen=True)
class Returned:
    place: int
    """In the summing order."""
    trip: Trip
    task: TrainTask | None = None
    result: TrainResult | None = None
    arrays: Weights | Resident = field(default_factory=list)
    is_fault: bool = False
    """Whether the node answered with an error or with nonsense."""


def inspect(federation: Federation, plan: Plan, replies: Iterable[Reply]) -> Iterator[Returned]:
    """One for each of the cohort, asked or not."""
    yield from (Returned(i, trip) for i, trip in enumerate(plan.trips) if i not in plan.tasks)
    places = list(plan.tasks)
    yield from (_judge(federation, plan, places[reply.position], reply) for reply in replies)


def first_to_arrive(config: Config, returns: Iterable[Returned]) -> Iterator[Returned]:
    """Real devices share nodes, so which of them was first is known only once all have come."""
    held = sorted(returns, key=lambda returned: returned.place)
    trips = cut_surplus(config, [each.trip for each in held], config.train.clients_per_round)
    held.reverse()
    for trip in trips:
        yield replace(held.pop(), trip=trip)


def in_summing_order(returns: Iterable[Returned]) -> Iterator[Returned]:
    """So that no byte depends on the order of arrival. An early one is held only until its turn."""
    early, turn = {}, 0
    for returned in returns:
        early[returned.place] = returned
        while turn in early:
            yield early.pop(turn)
            turn += 1


def _judge(federation: Federation, plan: Plan, place: int, reply: Reply) -> Returned:
    expected, task, body = plan.trips[place], plan.tasks[place], reply.body
    if isinstance(body, NoAnswer):
        trip = expected.failed(Failure(_STATUSES[body.cause], body.reason))
        return Returned(place, trip, is_fault=body.cause in ("raised", "malformed"))
    try:
        result = _checked_result(body, task)
        trip = federation.timing.observe(expected, result, reply.seconds)
        arrays = (
            plan.merger.read(body.resident or body.arrays) if trip.counts(federation.config) else []
        )
    except FlawError as flaw:
        return Returned(place, expected.failed(Failure("rejected", str(flaw))), is_fault=True)
    return Returned(place, trip, task, result, arrays)


def _checked_result(answer: Answer, task: TrainTask) -> TrainResult:
    result = answer.content
    assert isinstance(result, TrainResult)
    if not (0 if task.deadline else task.steps) <= result.steps <= task.steps:
        raise FlawError("the reply's step count is not one that was asked for")
    if not all(0 <= seconds < math.inf for seconds in (result.seconds, result.measuring_seconds)):
        raise FlawError("the reply's time is impossible")
    if not math.isfinite(result.loss):
        raise FlawError(NOT_FINITE)
    return result
