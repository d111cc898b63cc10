"""Asking many questions of the nodes, with a cut-off for each node."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fedpace.common.protocol.messages import TIMED_OUT, Request, Response, RpcFailure
from fedpace.server.nodes.transport import Transport, arrivals


class Reply(NamedTuple):
    position: int
    """Of its question."""
    body: Response | RpcFailure
    seconds: float | None = None
    """From when the node could start on it until it arrived."""


class _Sent(NamedTuple):
    position: int
    node: int
    time: float


class Courier:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._overdue: dict[str, int] = {}

    def exchange(
        self,
        nodes: Sequence[int],
        question_at: Callable[[int], Request],
        patience: float,
        windows: Mapping[int, int] = {},
    ) -> Iterator[Reply]:
        """Yield one reply for each position, as they come. A node has `patience` seconds for each
        in turn. It holds at most its window of questions, and each is made only as it is sent,
        which bounds the memory of a large cohort."""
        queues: dict[int, deque[int]] = defaultdict(deque)
        for position, node in enumerate(nodes):
            queues[node].append(position)
        unanswered = set(range(len(nodes)))
        pending: dict[str, _Sent] = {}
        cutoffs: dict[int, float] = {}
        free_since: dict[int, float] = defaultdict(float)

        def send(turns: list[int]) -> None:
            now = time.monotonic()
            cutoffs.update(dict.fromkeys(turns, now + patience))
            if batch := [
                _Sent(queues[node].popleft(), node, now) for node in turns if queues[node]
            ]:
                tickets = self._transport.send([(s.node, question_at(s.position)) for s in batch])
                pending.update(zip(tickets, batch, strict=False))

        def receive() -> deque[Reply]:
            asked_at, replies, turns = time.monotonic(), deque[Reply](), []
            for delivery in arrivals(self._transport, pending):
                sent = pending.pop(delivery.ticket)
                # A node takes its questions in turn, so it started on this one after the last.
                seconds = delivery.arrived - max(sent.time, free_since[sent.node])
                free_since[sent.node] = delivery.arrived
                replies.append(Reply(sent.position, delivery.body, seconds))
                unanswered.remove(sent.position)
                turns.append(sent.node)
            send(turns)
            for ticket, sent in list(pending.items()):
                if cutoffs[sent.node] < asked_at:
                    self.give_up(ticket, pending.pop(ticket).node)
            return replies

        send([node for node in queues for _ in range(windows.get(node, 1))])
        while pending:
            replies = receive()
            while replies:
                yield replies.popleft()
        yield from (Reply(position, TIMED_OUT) for position in sorted(unanswered))

    def give_up(self, ticket: str, node: int) -> None:
        self._overdue[ticket] = node

    def busy_nodes(self) -> set[int]:
        """Those that still owe a reply which missed its cut-off. Such replies end here."""
        for delivery in arrivals(self._transport, self._overdue):
            del self._overdue[delivery.ticket]
        return set(self._overdue.values())
