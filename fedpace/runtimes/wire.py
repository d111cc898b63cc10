"""The encoding of a Flower Message on the gRPC stream: a JSON header, then each array's bytes."""

import zlib
from collections.abc import Sequence
from functools import reduce

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from pydantic import BaseModel, NonNegativeInt

from fedpace.common.protocol.flower_records import APP_RAISED, records
from fedpace.runtimes.limits import HEADER_LIMIT, MESSAGE_LIMIT

TOKEN_KEY = "fedpace-token"
# A header starts with this, then eight hex digits: the checksum of the rest of the message.
_MARK = b'{"crc32":"'
_DIGITS = slice(len(_MARK), len(_MARK) + 8)


class ChecksumError(ValueError):
    """A message failed its checksum. TCP's own checksum lets some errors through."""


class ArrayHeader(BaseModel):
    """The type and shape of one array in a message."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    stype: str


class Header(BaseModel):
    """A message's type, texts and array shapes. The stream alone ties a reply to its request."""

    message_type: str
    error: str | None = None
    texts: dict[str, dict[str, str]] = {}
    arrays: dict[str, dict[str, ArrayHeader]] = {}


def encode(message: Message, over_tls: bool = False) -> list[bytes]:
    """Return a message's header and arrays as bytes. Raise `ValueError` if it is too large. TLS
    detects damage itself, so there it gets no checksum."""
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
    if over_tls:
        return _within_limits([header.model_dump_json().encode(), *parts])
    rest = b'",' + header.model_dump_json().encode().removeprefix(b"{")
    return _within_limits([_MARK + _checksum([rest, *parts]) + rest, *parts])


def decode(parts: Sequence[bytes], over_tls: bool = False) -> tuple[str, RecordDict | Error]:
    """Return a message's type and body. Raise `ValueError` if it is malformed."""
    first, *rest = _within_limits(list(parts))
    # A message with neither mark nor checksum may be an older release's error, worth reporting.
    if not over_tls and first.startswith(_MARK) != (
        first[_DIGITS] == _checksum([first[_DIGITS.stop :], *rest])
    ):
        raise ChecksumError("it was damaged on the way")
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


def _checksum(parts: list[bytes]) -> bytes:
    return b"%08x" % reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)


def _within_limits(parts: list[bytes]) -> list[bytes]:
    if parts and len(parts[0]) > HEADER_LIMIT:
        raise ValueError(f"its header is over the limit of {HEADER_LIMIT >> 20} MiB")
    if sum(map(len, parts)) > MESSAGE_LIMIT:
        raise ValueError(f"it is over the limit of {MESSAGE_LIMIT >> 20} MiB")
    return parts
