"""From a node's reply to how the trip went. Nothing that a node sends is taken on trust."""

import math
from dataclasses import replace

import numpy as np

from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Layout, all_finite, layout, size_in_bytes, unpack
from fedpace.common.protocol.messages import ClientState, Request, RpcFailure
from fedpace.common.protocol.training import TrainRequest, TrainResult
from fedpace.server.aggregation.codecs import NOT_FINITE, Codec, InvalidUpdateError
from fedpace.server.algorithms.base import Work, effective_steps
from fedpace.server.federation import Federation
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.storage.tables import Status
from fedpace.server.trips import Failure, TripResult, Update

_STATUSES: dict[str, Status] = {
    "raised": "lost",
    "gone": "lost",
    "late": "late",
    "malformed": "rejected",
}


def validate_response(
    federation: Federation, codec: Codec, expected: TripResult, request: Request, reply: Reply
) -> TripResult:
    """Return how a trip went, with its update if that is acceptable."""
    task, body, plan = request.content, reply.body, expected.plan
    if isinstance(body, RpcFailure):
        trip = expected.failed(Failure(_STATUSES[body.cause], body.reason))
        return replace(trip, is_fault=body.cause in ("raised", "malformed"))
    report = body.content
    assert isinstance(task, TrainRequest) and isinstance(report, TrainResult)
    try:
        _check_report(report, task)
        trip = replace(federation.timing.observe(expected, report, reply.seconds), report=report)
        if not trip.accepted:
            return trip
        arrays = codec.decode(body.resident or body.arrays, request.weights)
        if body.client_state or federation.client_state_layouts:
            _check_state(body.client_state, federation.client_state_layouts)
    except InvalidUpdateError as error:
        return replace(expected.failed(Failure("rejected", str(error))), is_fault=True)
    mu = 0 if task.adam or task.compiled else task.mu
    effective = effective_steps(trip.steps, task.lr, mu, task.momentum)
    work = Work(plan.user, plan.samples, trip.steps, effective, trip.weight, report.loss)
    return replace(trip, update=Update(work, arrays, request.weights, body.client_state))


def _check_report(report: TrainResult, task: TrainRequest) -> None:
    if not (0 if task.deadline else task.steps) <= report.steps <= task.steps:
        raise InvalidUpdateError("the reply's step count is not one that was asked for")
    if not all(0 <= seconds < math.inf for seconds in (report.seconds, report.measuring_seconds)):
        raise InvalidUpdateError("the reply's time is impossible")
    if not math.isfinite(report.loss):
        raise InvalidUpdateError(NOT_FINITE)


def _check_state(state: ClientState, layouts: dict[str, Layout]) -> None:
    arrays, expected = {name: [array] for name, array in state.items()}, dict(layouts)
    if personal := layouts.get(PERSONAL_WEIGHTS):
        expected[PERSONAL_WEIGHTS] = [((size_in_bytes(personal),), np.dtype(np.uint8).str)]
    if {name: layout(each) for name, each in arrays.items()} != expected:
        raise InvalidUpdateError("the user's state has the wrong shapes or types")
    if personal:
        like = [np.empty(shape, dtype) for shape, dtype in personal]
        arrays[PERSONAL_WEIGHTS] = unpack(state[PERSONAL_WEIGHTS], like)
    if not all(map(all_finite, arrays.values())):
        raise InvalidUpdateError(NOT_FINITE)
