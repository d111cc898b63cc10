"""Splitting a message's parts into small frames for Flower's stream, and joining them again.

Protobuf and gRPC copy a frame several times. Sent in one piece, a large model would cost the server
that many copies for each node. A frame's `tensor_type` holds the number of bytes that remain of its
last part, and the next frame starts with them. It is empty in a message's last frame.
"""

from collections.abc import Iterable, Iterator
from io import BytesIO

from flwr.proto.transport_pb2 import Parameters

from fedpace.runtimes.limits import FRAME_BYTES, MESSAGE_LIMIT

# About what an empty part takes in memory, so that their number is bounded too.
PART_BYTES = 100


class FramingError(Exception):
    """An invalid frame, after which the next message cannot be found in the stream."""


def split(parts: Iterable[bytes]) -> Iterator[Parameters]:
    """Yield the frames of one message, each with at most `FRAME_BYTES` of data."""
    pieces: list[bytes] = []
    room = FRAME_BYTES
    for part in parts:
        start = 0
        while (remaining := len(part) - start - room) > 0:
            pieces.append(part[start : start + room])
            yield Parameters(tensors=pieces, tensor_type=str(remaining))
            pieces, start, room = [], start + room, FRAME_BYTES
        pieces.append(part[start:])
        room -= len(part) - start
    yield Parameters(tensors=pieces)


def join(frames: Iterable[Parameters]) -> list[bytes] | None:
    """Return the parts of the next message, or None if the frames end before it does."""
    parts: list[BytesIO] = []
    size = expected = 0
    for frame in frames:
        pieces, remaining = list(frame.tensors), _remaining(frame)
        if expected:
            if not pieces or len(pieces[0]) + (0 if pieces[1:] else remaining) != expected:
                raise FramingError("a frame does not continue the one before")
            parts[-1].write(pieces.pop(0))
        size += sum(map(len, pieces)) + remaining * bool(pieces)
        if max(size, PART_BYTES * (len(parts) + len(pieces))) > MESSAGE_LIMIT:
            raise FramingError(f"a message is over the limit of {MESSAGE_LIMIT >> 20} MiB")
        parts += map(BytesIO, pieces)
        if not (expected := remaining):
            return [part.getvalue() for part in parts]
        if pieces:
            # Allocated at its full size, since growing it would fragment the heap.
            parts[-1] = BytesIO(bytes(len(pieces[-1]) + remaining))
            parts[-1].write(pieces[-1])
    return None


def _remaining(frame: Parameters) -> int:
    text = frame.tensor_type or "0"
    if not text.isdecimal() or len(text) > 20 or (int(text) and not frame.tensors):
        raise FramingError("a frame is malformed")
    return int(text)
