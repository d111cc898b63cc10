"""Requests and responses as Flower's messages."""

import math
from collections.abc import Mapping
from io import BytesIO
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from numpy.typing import NDArray

from fedpace.common.console import one_line
from fedpace.common.data.views import View
from fedpace.common.model.weights import Weights
from fedpace.common.protocol import (
    evaluation,
    handshake,
    results,
    secure,
    statistics,
    sums,
    training,
)
from fedpace.common.protocol.messages import (
    MALFORMED,
    ClientState,
    Content,
    Request,
    Response,
    RpcFailure,
)

# Flower's error codes.
APP_RAISED, NODE_UNAVAILABLE = 2, 5

R = TypeVar("R", ArrayRecord, ConfigRecord)


class Route(NamedTuple):
    """The Flower message type of a request, and the content of its response."""

    message_type: str
    response: type[Content] | None


ROUTES: dict[type[Content], Route] = {
    handshake.InfoRequest: Route("query.hello", handshake.NodeInfo),
    handshake.SetupRequest: Route("query.assign", handshake.SetupResponse),
    handshake.NotAdmitted: Route("query.wait", None),
    handshake.CompareRequest: Route("query.compare", handshake.CompareResponse),
    sums.SumRequest: Route("query.sum", None),
    training.TrainRequest: Route("train", training.TrainResult),
    evaluation.EvaluateRequest: Route("evaluate", evaluation.Scores),
    evaluation.PersonalEvaluateRequest: Route("evaluate.personal", evaluation.Scores),
    secure.KeyRequest: Route("query.keys", secure.KeyResponse),
    secure.ShareRequest: Route("query.shares", secure.ShareResponse),
    secure.UnmaskRequest: Route("query.unmask", secure.UnmaskResponse),
    training.LossRequest: Route("query.loss", training.Loss),
    evaluation.StatisticsRequest: Route("query.statistics", None),
    evaluation.GradientRequest: Route("query.gradient", None),
    statistics.SchemaRequest: Route("query.schema", statistics.SchemaResponse),
    statistics.MomentsRequest: Route("query.moments", None),
    statistics.SummaryRequest: Route("query.summary", statistics.DataSummary),
    results.FinalModel: Route("query.final", None),
    results.OwnModelRequest: Route("query.own", None),
}


def pack(
    content: Content | None, view: View | None = None, **arrays: ArrayRecord | None
) -> RecordDict:
    """Return the records of a message with that content and those arrays."""
    packed = RecordDict({name: record for name, record in arrays.items() if record})
    if content is not None:
        packed["fedpace"] = ConfigRecord({"json": content.model_dump_json()})
    if view is not None:
        packed["view"] = ConfigRecord({"json": view.model_dump_json()})
    return packed


def request_in(message: Message, kind: type[Content]) -> Request:
    """Return the request in a message. Raise ValueError unless it has the expected content."""
    weights, correction, frozen = (
        _weights_in(message, name) for name in ("arrays", "correction", "frozen")
    )
    content, state = _content_in(message, kind), _client_state_in(message)
    given = records(message, ConfigRecord).get("view")
    view = View.model_validate_json(str(given.get("json"))) if given else None
    return Request(content, weights, next(iter(correction), None), frozen, state, view)


def reply_with(response: Response | RpcFailure, message: Message) -> Message:
    """Return the Flower reply to a message."""
    if isinstance(response, RpcFailure):
        return Message(Error(APP_RAISED, response.reason), reply_to=message)
    arrays, state = to_record(response.arrays), named_record(response.client_state)
    return Message(pack(response.content, arrays=arrays, client_state=state), reply_to=message)


def response_in(reply: Message, asked: type[Content]) -> Response | RpcFailure:
    """Return the response in a reply, or the reason why it has none."""
    if reply.has_error():
        gone = reply.error.code == NODE_UNAVAILABLE
        return RpcFailure("gone" if gone else "raised", reason_for(reply))
    kind = ROUTES[asked].response
    try:
        content = _content_in(reply, kind) if kind else None
        return Response(content, _weights_in(reply, "arrays"), client_state=_client_state_in(reply))
    except ValueError:
        return MALFORMED


def reason_for(reply: Message) -> str:
    """Return the reason that an error reply gives."""
    return one_line(reply.error.reason or "no reason given")


def records(message: Message, kind: type[R]) -> dict[str, R]:
    """Return a message's records of one type. Flower's `array_records` and its like make a
    reference cycle, which would keep the weights in memory until the next full garbage
    collection."""
    return {name: record for name, record in message.content.items() if isinstance(record, kind)}


def _content_in(message: Message, kind: type[Content]) -> Content:
    text = records(message, ConfigRecord).get("fedpace", ConfigRecord()).get("json")
    return kind.model_validate_json(str(text))


def _weights_in(message: Message, name: str) -> Weights:
    return to_weights(records(message, ArrayRecord).get(name, ArrayRecord()))


def _client_state_in(message: Message) -> ClientState:
    record = records(message, ArrayRecord).get("client_state", ArrayRecord())
    return {name: _view(array) for name, array in record.items()}


def to_record(weights: Weights) -> ArrayRecord:
    """Return weights as a record."""
    return named_record({str(index): array for index, array in enumerate(weights)})


def named_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Return named arrays as a record."""
    return ArrayRecord({name: _array(values) for name, values in arrays.items()})


def _array(values: NDArray[Any]) -> Array:
    """Return what `Array(values)` holds, in one copy where `np.save` makes several."""
    values, header = np.asarray(values, order="C"), BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    data = header.getvalue() + values.reshape(-1).view(np.uint8).data
    return Array(str(values.dtype), values.shape, "numpy.ndarray", data)


def to_weights(record: ArrayRecord) -> Weights:
    """Return a record's arrays, without copying them."""
    return [_view(array) for array in record.values()]


def _view(array: Array) -> NDArray[Any]:
    """Return the array without copying it, and without evaluating its .npy header."""
    start = 10 + int.from_bytes(array.data[8:10], "little")
    order: Any = "F" if b"'fortran_order': True" in array.data[:start] else "C"
    try:
        flat = np.frombuffer(array.data, np.dtype(array.dtype), offset=start)
    except TypeError as error:
        raise ValueError(f"unknown dtype {array.dtype!r}") from error
    if flat.size != math.prod(array.shape):
        raise ValueError(f"{flat.size} values for the shape {array.shape}")
    return flat.reshape(array.shape, order=order)
