"""A message's parts as a run of small frames on Flower's stream.

Protobuf and gRPC copy a frame several times over. Sent whole, a large model would cost the server
that many copies for each node. A frame's `tensor_type` says how many bytes its last piece lacks,
and the next frame starts with those. It is empty in a message's last frame.
"""

from collections.abc import Iterable, Iterator
from io import BytesIO

from flwr.proto.transport_pb2 import Parameters

from fedpace.runtimes.limits import FRAME_BYTES, MESSAGE_LIMIT

# About what an empty part takes in memory, so that their number is bounded too.
PART_BYTES = 100


class FramingError(Exception):
    """Where the next message starts is unknown, so the stream is of no more use."""


def cut(parts: Iterable[bytes]) -> Iterator[Parameters]:
    pieces: list[bytes] = []
    room = FRAME_BYTES
    for part in parts:
        start = 0
        while (lacking := len(part) - start - room) > 0:
            pieces.append(part[start : start + room])
            yield Parameters(tensors=pieces, tensor_type=str(lacking))
            pieces, start, room = [], start + room, FRAME_BYTES
        pieces.append(part[start:])
        room -= len(part) - start
    yield Parameters(tensors=pieces)


def gather(frames: Iterable[Parameters]) -> list[bytes] | None:
    """The parts of the next message, or None if the frames end first."""
    parts: list[BytesIO] = []
    size = owed = 0
    for frame in frames:
        pieces, lacking = list(frame.tensors), _lacking(frame)
        if owed:
            if not pieces or len(pieces[0]) + (0 if pieces[1:] else lacking) != owed:
                raise FramingError("a frame does not continue the one before")
            parts[-1].write(pieces.pop(0))
        size += sum(map(len, pieces)) + lacking * bool(pieces)
        if max(size, PART_BYTES * (len(parts) + len(pieces))) > MESSAGE_LIMIT:
            raise FramingError(f"a message is over the limit of {MESSAGE_LIMIT >> 20} MiB")
        parts += map(BytesIO, pieces)
        if not (owed := lacking):
            return [part.getvalue() for part in parts]
        if pieces:
            # At its full size from the start: growing it would leave the heap full of holes.
            parts[-1] = BytesIO(bytes(len(pieces[-1]) + lacking))
            parts[-1].write(pieces[-1])
    return None


def _lacking(frame: Parameters) -> int:
    text = frame.tensor_type or "0"
    if not text.isdecimal() or len(text) > 20 or (int(text) and not frame.tensors):
        raise FramingError("a frame is malformed")
    return int(text)
