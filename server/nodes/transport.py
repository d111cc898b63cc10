"""What the server needs of whatever carries its messages."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from fedpace.common.protocol.messages import Request, Response, RpcFailure

POLL_SECONDS = 0.05


class Delivery(NamedTuple):
    ticket: str
    body: Response | RpcFailure
    arrived: float
    """By `time.monotonic`. It may have lain there since."""


class Transport(Protocol):
    """Nodes have numbers. One that reconnects gets a new one."""

    def connected(self) -> set[int]: ...

    def send(self, questions: Sequence[tuple[int, Request]]) -> list[str]:
        """Start each on its way to its node, and give a ticket for each."""

    def receive(self, tickets: Collection[str]) -> list[Delivery]:
        """Those that have come. If none has, wait about POLL_SECONDS for one."""


def arrivals(transport: Transport, tickets: Collection[str]) -> list[Delivery]:
    """In order, and each once, however often it was delivered."""
    deliveries = transport.receive(tickets) if tickets else []
    awaited = {each.ticket: each for each in deliveries if each.ticket in tickets}
    return sorted(awaited.values(), key=lambda delivery: delivery.arrived)
