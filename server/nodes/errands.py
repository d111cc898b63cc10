"""Questions to single nodes that the run does not wait for."""

import time

from fedpace.common.protocol.messages import TIMED_OUT, Request, Response, RpcFailure
from fedpace.server.nodes.transport import Transport, arrivals


class Errands:
    def __init__(self, transport: Transport, patience: float) -> None:
        self._transport, self._patience = transport, patience
        self._open: dict[str, tuple[int, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def ask(self, nodes: list[int], question: Request) -> None:
        tickets = self._transport.send([(node, question) for node in nodes]) if nodes else []
        cutoff = time.monotonic() + self._patience
        self._open.update(zip(tickets, ((node, cutoff) for node in nodes), strict=False))

    def ended(self) -> dict[int, Response | RpcFailure]:
        """By node, since the last call."""
        now = time.monotonic()
        deliveries = arrivals(self._transport, self._open)
        bodies = {self._open.pop(delivery.ticket)[0]: delivery.body for delivery in deliveries}
        expired = [ticket for ticket, (_, cutoff) in self._open.items() if cutoff < now]
        return bodies | {self._open.pop(ticket)[0]: TIMED_OUT for ticket in expired}
