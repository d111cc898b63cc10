"""A Message on Flower's gRPC stream: a JSON header, then each array's bytes."""

from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from pydantic import BaseModel, NonNegativeInt

from common.protocol.flower_records import APP_RAISED, records
from fedpace.runtimes.limits import HEADER_LIMIT, MESSAGE_LIMIT

TOKEN_KEY = "fedpace-token"


class ArrayHeader(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    stype: str


class Header(BaseModel):
    """It names no sender and no round: a reply is tied to its request by the stream alone."""

    message_type: str
    error: str | None = None
    texts: dict[str, dict[str, str]] = {}
    arrays: dict[str, dict[str, ArrayHeader]] = {}


def encode(message: Message) -> list[bytes]:
    """Raises ValueError past a limit."""
    header, parts = Header(message_type=message.metadata.message_type), []
    if message.has_error():
        header.error = message.error.reason or ""
    else:
        for name, texts in records(message, ConfigRecord).items():
            header.texts[name] = {key: str(text) for key, text in texts.items()}
        for name, record in records(message, ArrayRecord).items():
            header.arrays[name] = {
                key: ArrayHeader(dtype=array.dtype, shape=array.shape, stype=array.stype)
                for key, array in record.items()
            }
            parts += [array.data for array in record.values()]
    return _within_limits([header.model_dump_json().encode(), *parts])


def decode(parts: Sequence[bytes]) -> tuple[str, RecordDict | Error]:
    """The message's type and body. Raises ValueError for anything malformed."""
    first, *rest = _within_limits(list(parts))
    header = Header.model_validate_json(first)
    if header.error is not None:
        return header.message_type, Error(APP_RAISED, header.error)
    if len(rest) != sum(map(len, header.arrays.values())):
        raise ValueError("the header does not match the arrays")
    content, data = RecordDict(), iter(rest)
    for name, texts in header.texts.items():
        content[name] = ConfigRecord(dict(texts))
    for name, arrays in header.arrays.items():
        content[name] = ArrayRecord(
            {key: Array(a.dtype, a.shape, a.stype, next(data)) for key, a in arrays.items()}
        )
    return header.message_type, content


def _within_limits(parts: list[bytes]) -> list[bytes]:
    if parts and len(parts[0]) > HEADER_LIMIT:
        raise ValueError(f"its header is over the limit of {HEADER_LIMIT >> 20} MiB")
    if sum(map(len, parts)) > MESSAGE_LIMIT:
        raise ValueError(f"it is over the limit of {MESSAGE_LIMIT >> 20} MiB")
    return parts
