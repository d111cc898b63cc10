"""Signs of life, which each end of the stream sends while it has nothing else to send.

gRPC pings a peer from which no byte has come for a while, and hangs up unless the ping is answered
soon. On a slow link a ping waits behind the model that was sent before it, so whoever sends a
model must keep hearing the other end, and never come to ping. Pings stay the judge, since gRPC
answers them even while a long native call keeps every Python thread from running.
"""

from collections.abc import Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

from fedpace.runtimes.limits import PULSE_SECONDS

Frame = TypeVar("Frame")


def with_pulse(outbox: SimpleQueue[Iterable[Frame] | None], pulse: Frame) -> Iterator[Frame]:
    """The frames of each message in `outbox` until None, and a pulse in every pause."""
    while True:
        try:
            message = outbox.get(timeout=PULSE_SECONDS)
        except Empty:
            message = [pulse]
        if message is None:
            return
        yield from message
