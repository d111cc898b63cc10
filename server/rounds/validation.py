"""From a node's reply to how the trip went. Nothing that a node sends is taken on trust."""

import math
from dataclasses import replace

import numpy as np

from fedpace.common.errors import RunError
from fedpace.common.model.partition import PERSONAL_WEIGHTS, is_finite_state
from fedpace.common.model.weights import Layout, layout, size_in_bytes
from fedpace.common.protocol.messages import ClientState, Request, RpcFailure
from fedpace.common.protocol.training import TrainRequest, TrainResult
from fedpace.server.aggregation.codecs import NOT_FINITE, Codec, InvalidUpdateError
from fedpace.server.algorithms.base import Work
from fedpace.server.federation import Federation
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.storage.tables import Status
from fedpace.server.trips import Failure, TripResult, Update

_STATUSES: dict[str, Status] = {
    "raised": "lost",
    "gone": "lost",
    "late": "late",
    "malformed": "rejected",
}


def validate_response(
    federation: Federation, codec: Codec, expected: TripResult, sent: NodeRequest, reply: Reply
) -> TripResult:
    """Return how a trip went, with its update if that is acceptable."""
    request, part = sent.request, sent.part
    task, body, plan = request.content, reply.body, expected.plan
    if isinstance(body, RpcFailure):
        trip = expected.failed(Failure(_STATUSES[body.cause], body.reason))
        return replace(trip, is_fault=body.cause in ("raised", "malformed"))
    report = body.content
    assert isinstance(task, TrainRequest) and isinstance(report, TrainResult)
    shard = federation.population.shard_of.get(plan.user)
    if report.lost_state == "refused" and shard:
        raise RunError(
            f"The node {shard.name} has lost the state of the user {plan.user!r}, such as its "
            "personal weights. Put the node's --state folder back, or start the node with "
            "--reset-lost-state to let its users start afresh."
        )
    try:
        _check_report(report, task)
        trip = replace(federation.timing.observe(expected, report, reply.seconds), report=report)
        # A site's own privacy account may allow fewer steps than a fleet's model expects.
        if not (trip := replace(trip, steps=min(trip.steps, report.steps))).accepted:
            return trip
        arrays = (
            codec.decode_part(body.arrays, request.weights, part)
            if part
            else codec.decode(body.resident or body.arrays, request.weights)
        )
        layouts = federation.client_state_layouts
        if shard and shard.info.keeps_state:
            if body.client_state or bool(layouts) == (report.state_version is None):
                raise InvalidUpdateError("the node has not stored the user's state")
        elif body.client_state or layouts:
            _check_state(request, body.client_state, layouts)
    except InvalidUpdateError as error:
        return replace(expected.failed(Failure("rejected", str(error))), is_fault=True)
    effective = task.effective_steps(trip.steps)
    work = Work(
        plan.user, plan.samples, trip.steps, effective, trip.weight, report.loss, width=plan.width
    )
    return replace(trip, update=Update(work, arrays, request.weights, body.client_state, part))


def _check_report(report: TrainResult, task: TrainRequest) -> None:
    if not (0 if task.deadline or task.dp_sgd else task.steps) <= report.steps <= task.steps:
        raise InvalidUpdateError("the reply's step count is not one that was asked for")
    if not all(0 <= seconds < math.inf for seconds in (report.seconds, report.measuring_seconds)):
        raise InvalidUpdateError("the reply's time is impossible")
    if not math.isfinite(report.loss):
        raise InvalidUpdateError(NOT_FINITE)


def _check_state(request: Request, state: ClientState, layouts: dict[str, Layout]) -> None:
    expected = dict(layouts)
    if personal := layouts.get(PERSONAL_WEIGHTS):
        expected[PERSONAL_WEIGHTS] = [((size_in_bytes(personal),), np.dtype(np.uint8).str)]
    if {name: layout([array]) for name, array in state.items()} != expected:
        raise InvalidUpdateError("the user's state has the wrong shapes or types")
    assert isinstance(request.content, TrainRequest)
    if not is_finite_state(state, request.content.model.personal, request.weights):
        raise InvalidUpdateError(NOT_FINITE)
