"""Questions that the server does not stand and wait for, with a cut-off for each node."""

import itertools
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from fedpace.common.protocol.messages import TIMED_OUT, Request
from fedpace.server.nodes.courier import Courier, Reply
from fedpace.server.nodes.transport import POLL_SECONDS, Transport, arrivals


class _Letter(NamedTuple):
    receipt: int
    question: Request
    patience: float
    window: int


class _Sent(NamedTuple):
    receipt: int
    node: int
    time: float
    patience: float


class Post:
    def __init__(self, transport: Transport, courier: Courier) -> None:
        self._transport, self._courier, self._receipts = transport, courier, itertools.count()
        self._queues: dict[int, deque[_Letter]] = defaultdict(deque)
        self._pending: dict[str, _Sent] = {}
        self._held = Counter[int]()
        self._free_since: dict[int, float] = defaultdict(float)
        self.replies: dict[int, Reply] = {}
        """By their receipts, in the order in which they came, for their senders to take."""

    def send(self, node: int, question: Request, patience: float, window: int) -> int:
        """Gives a receipt. The `patience` runs from when the node is done with earlier ones. It
        holds at most `window` at a time, which bounds the memory of what is on its way."""
        letter = _Letter(next(self._receipts), question, patience, window)
        self._queues[node].append(letter)
        self._hand_over(node)
        return letter.receipt

    def wait(self) -> None:
        """For a moment, or until a reply comes."""
        if not self._pending:
            return time.sleep(POLL_SECONDS)
        asked_at = time.monotonic()
        for delivery in arrivals(self._transport, self._pending):
            sent = self._pending.pop(delivery.ticket)
            seconds = delivery.arrived - self._begun(sent)
            self._free_since[sent.node] = delivery.arrived
            self.replies[sent.receipt] = Reply(sent.receipt, delivery.body, seconds)
            self._held[sent.node] -= 1
            self._hand_over(sent.node)
        for sent in {sent.node: sent for sent in reversed(self._pending.values())}.values():
            if self._begun(sent) + sent.patience < asked_at:
                self._give_up(sent.node)

    def settle(self) -> None:
        """Leave no node at work, so that each hears the goodbye."""
        self._queues.clear()
        while self._pending:
            self.wait()
        self.replies.clear()

    def _hand_over(self, node: int) -> None:
        queue = self._queues[node]
        while queue and self._held[node] < queue[0].window:
            receipt, question, patience, _ = queue.popleft()
            sent = _Sent(receipt, node, time.monotonic(), patience)
            if tickets := self._transport.send([(node, question)]):
                self._pending[tickets[0]] = sent
                self._held[node] += 1
            else:
                self.replies[receipt] = Reply(receipt, TIMED_OUT)

    def _give_up(self, node: int) -> None:
        tickets = [ticket for ticket, sent in self._pending.items() if sent.node == node]
        receipts = [self._pending.pop(ticket).receipt for ticket in tickets]
        for ticket in tickets:
            self._courier.give_up(ticket, node)
        for receipt in receipts + [letter.receipt for letter in self._queues.pop(node, ())]:
            self.replies[receipt] = Reply(receipt, TIMED_OUT)
        del self._held[node]

    def _begun(self, sent: _Sent) -> float:
        return max(sent.time, self._free_since[sent.node])
