"""Any Flower Grid as the core's transport."""

import time
from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedpace.common.model.weights import Weights
from fedpace.common.protocol.flower_records import (
    ROUTES,
    named_record,
    pack,
    response_in,
    to_record,
)
from fedpace.common.protocol.messages import Content, Request
from fedpace.server.nodes.transport import POLL_SECONDS, Delivery


@runtime_checkable
class TimesArrivals(Protocol):
    """Our own grids. Flower's do not say when a reply came, so there it counts when we look."""

    def pull_timed(self, message_ids: Collection[str]) -> list[tuple[Message, float]]: ...


class GridTransport:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._pull = grid.pull_timed if isinstance(grid, TimesArrivals) else self._pull_untimed
        self._asked: dict[str, type[Content]] = {}
        self._encoded: tuple[Weights, ArrayRecord] = [], ArrayRecord()

    def connected(self) -> set[int]:
        return set(self.grid.get_node_ids())

    def send(self, questions: Sequence[tuple[int, Request]]) -> list[str]:
        tickets = list(self.grid.push_messages([self.message(*each) for each in questions]))
        self._asked.update(zip(tickets, (type(q.content) for _, q in questions), strict=False))
        return tickets

    def receive(self, tickets: Collection[str]) -> list[Delivery]:
        end, deliveries = time.monotonic() + POLL_SECONDS, []
        for reply, arrived in self._pull(tickets):
            ticket = reply.metadata.reply_to_message_id
            if asked := self._asked.pop(ticket, None):
                deliveries.append(Delivery(ticket, response_in(reply, asked), arrived))
        if not deliveries:
            # Our own grids have waited already. Flower's return at once.
            time.sleep(max(0, end - time.monotonic()))
        return deliveries

    def message(self, node: int, question: Request, group: str | None = None) -> Message:
        correction = None if question.correction is None else to_record([question.correction])
        arrays, frozen = (self.record_of(each) for each in (question.weights, question.frozen))
        own = named_record(question.client_state)
        content = pack(
            question.content, arrays=arrays, correction=correction, frozen=frozen, client_state=own
        )
        return Message(content, node, ROUTES[type(question.content)].message_type, group_id=group)

    def record_of(self, weights: Weights) -> ArrayRecord | None:
        """Every message with one model shares one copy of it."""
        if not weights:
            return None
        if self._encoded[0] is not weights:
            self._encoded = weights, to_record(weights)
        return self._encoded[1]

    def _pull_untimed(self, message_ids: Collection[str]) -> list[tuple[Message, float]]:
        replies = list(self.grid.pull_messages(list(message_ids)))
        return [(reply, time.monotonic()) for reply in replies]
