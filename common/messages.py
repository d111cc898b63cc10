"""Contents and weights in and out of Flower's records."""

import math
from io import BytesIO
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from common.contents import Content
from common.weights import Weights

HELLO, ASSIGN, TRAIN, EVALUATE = "query.hello", "query.assign", "train", "evaluate"
GRADIENT = "query.gradient"

# Flower's error codes.
APP_RAISED, NODE_UNAVAILABLE = 2, 5

C = TypeVar("C", bound=Content)
R = TypeVar("R", ArrayRecord, ConfigRecord)


def pack(content: Content, arrays: ArrayRecord | None = None) -> RecordDict:
    packed = RecordDict({"fedpace": ConfigRecord({"json": content.model_dump_json()})})
    if arrays is not None:
        packed["arrays"] = arrays
    return packed


def records(message: Message, kind: type[R]) -> dict[str, R]:
    """Flower's `array_records` and its like make a reference cycle, which would keep the weights
    in memory until the next full garbage collection."""
    return {name: record for name, record in message.content.items() if isinstance(record, kind)}


def unpack(message: Message, kind: type[C]) -> C:
    """Raises ValueError for anything else than the expected content."""
    text = records(message, ConfigRecord).get("fedpace", ConfigRecord()).get("json")
    return kind.model_validate_json(str(text))


def weights_in(message: Message, name: str = "arrays") -> Weights:
    return to_weights(records(message, ArrayRecord).get(name, ArrayRecord()))


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({str(index): _array(w) for index, w in enumerate(weights)})


def _array(values: NDArray[Any]) -> Array:
    """What `Array(values)` holds, in one copy where `np.save` makes several."""
    values, header = np.asarray(values, order="C"), BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    data = header.getvalue() + values.reshape(-1).view(np.uint8).data
    return Array(str(values.dtype), values.shape, "numpy.ndarray", data)


def to_weights(record: ArrayRecord) -> Weights:
    return [_view(array) for array in record.values()]


def _view(array: Array) -> NDArray[Any]:
    """Unlike `Array.numpy`, this copies nothing and evaluates nothing in the .npy header."""
    start = 10 + int.from_bytes(array.data[8:10], "little")
    order: Any = "F" if b"'fortran_order': True" in array.data[:start] else "C"
    try:
        flat = np.frombuffer(array.data, np.dtype(array.dtype), offset=start)
    except TypeError as error:
        raise ValueError(f"unknown dtype {array.dtype!r}") from error
    if flat.size != math.prod(array.shape):
        raise ValueError(f"{flat.size} values for the shape {array.shape}")
    return flat.reshape(array.shape, order=order)
