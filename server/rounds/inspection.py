"""From a node's reply to how the trip went. Nothing that a node sends is taken on trust."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fedpace.common.model.weights import DeviceUpdate, Weights
from fedpace.common.protocol.messages import ClientState, Response, RpcFailure
from fedpace.common.protocol.training import TrainRequest, TrainResult
from fedpace.server.algorithms.merging import NOT_FINITE, InvalidUpdateError, Merger
from fedpace.server.federation import Federation
from fedpace.server.nodes.courier import Reply
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.rounds.client_state import Lockers
from fedpace.server.storage.tables import Status
from fedpace.server.timing.base import Failure, TripResult

_STATUSES: dict[str, Status] = {
    "raised": "lost",
    "gone": "lost",
    "late": "late",
    "malformed": "rejected",
}


class Errand(NamedTuple):
    """A trip whose work is sent out."""

    expected: TripResult
    task: TrainRequest
    request: NodeRequest
    patience: float
    """Seconds to wait for the reply."""


@dataclass(frozen=True)
class Returned:
    trip: TripResult
    task: TrainRequest | None = None
    result: TrainResult | None = None
    arrays: Weights | DeviceUpdate = field(default_factory=list)
    start: Weights = field(default_factory=list)
    """The model that the user was given."""
    client_state: ClientState = field(default_factory=dict)
    is_fault: bool = False
    """Whether the node answered with an error or with nonsense."""
    start_seconds: float | None = None


class Inspector(NamedTuple):
    federation: Federation
    merger: Merger
    lockers: Lockers

    def judge(self, errand: Errand, reply: Reply) -> Returned:
        expected, task, body = errand.expected, errand.task, reply.body
        if isinstance(body, RpcFailure):
            trip = expected.failed(Failure(_STATUSES[body.cause], body.reason))
            return Returned(trip, is_fault=body.cause in ("raised", "malformed"))
        try:
            result = _checked_result(body, task)
            trip = self.federation.timing.observe(expected, result, reply.seconds)
            if not trip.counts(self.federation.config):
                return Returned(trip, task, result)
            start = errand.request.question.weights
            arrays = self.merger.read(body.resident or body.arrays, start)
            return Returned(
                trip, task, result, arrays, start, self.lockers.checked(body.client_state)
            )
        except InvalidUpdateError as flaw:
            return Returned(expected.failed(Failure("rejected", str(flaw))), is_fault=True)


def _checked_result(answer: Response, task: TrainRequest) -> TrainResult:
    result = answer.content
    assert isinstance(result, TrainResult)
    if not (0 if task.deadline else task.steps) <= result.steps <= task.steps:
        raise InvalidUpdateError("the reply's step count is not one that was asked for")
    if not all(0 <= seconds < math.inf for seconds in (result.seconds, result.measuring_seconds)):
        raise InvalidUpdateError("the reply's time is impossible")
    if not math.isfinite(result.loss):
        raise InvalidUpdateError(NOT_FINITE)
    return result
