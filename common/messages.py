"""Contents and weights in and out of Flower's records."""

import math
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


def pack(content: Content, arrays: ArrayRecord | None = None) -> RecordDict:
    records = RecordDict({"fedpace": ConfigRecord({"json": content.model_dump_json()})})
    if arrays is not None:
        records["arrays"] = arrays
    return records


def unpack(message: Message, kind: type[C]) -> C:
    """Raises ValueError for anything else than the expected content."""
    text = message.content.config_records.get("fedpace", ConfigRecord()).get("json")
    return kind.model_validate_json(str(text))


def weights_in(message: Message, name: str = "arrays") -> Weights:
    return to_weights(message.content.array_records.get(name, ArrayRecord()))


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({str(index): Array(np.asarray(w)) for index, w in enumerate(weights)})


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
