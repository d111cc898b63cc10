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
    """One of fedpace's grids. Flower's do not say when a reply came, so there it counts when it is
    read."""

    def pull_timed(self, message_ids: Collection[str]) -> list[tuple[Message, float]]:
        """Return the replies that have come, each with its time of arrival."""


class GridTransport:
    """A `Transport` over a Flower Grid."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._pull = grid.pull_timed if isinstance(grid, TimesArrivals) else self._pull_untimed
        self._asked: dict[str, type[Content]] = {}
        self._encoded: tuple[Weights, ArrayRecord] = [], ArrayRecord()

    def connected(self) -> set[int]:
        """Return the nodes that are connected now."""
        return set(self.grid.get_node_ids())

    def send(self, requests: Sequence[tuple[int, Request]]) -> list[str]:
        """Push each request to its node, and return the messages' ids."""
        request_ids = list(self.grid.push_messages([self.message(*each) for each in requests]))
        self._asked.update(zip(request_ids, (type(q.content) for _, q in requests), strict=False))
        return request_ids

    def receive(self, request_ids: Collection[str]) -> list[Delivery]:
        """Return the replies that have come, after a short wait if there are none."""
        end, deliveries = time.monotonic() + POLL_SECONDS, []
        for reply, arrived in self._pull(request_ids):
            request_id = reply.metadata.reply_to_message_id
            if asked := self._asked.pop(request_id, None):
                deliveries.append(Delivery(request_id, response_in(reply, asked), arrived))
        if not deliveries:
            # Our own grids have waited already. Flower's return at once.
            time.sleep(max(0, end - time.monotonic()))
        return deliveries

    def message(self, node: int, request: Request, group: str | None = None) -> Message:
        """Return a request as a Flower message."""
        correction = None if request.correction is None else to_record([request.correction])
        arrays, frozen = (self.record_of(each) for each in (request.weights, request.frozen))
        state = named_record(request.client_state)
        content = pack(
            request.content,
            request.view,
            arrays=arrays,
            correction=correction,
            frozen=frozen,
            client_state=state,
        )
        return Message(content, node, ROUTES[type(request.content)].message_type, group_id=group)

    def record_of(self, weights: Weights) -> ArrayRecord | None:
        """Return weights as a record. All messages with one model share one copy of it."""
        if not weights:
            return None
        if self._encoded[0] is not weights:
            self._encoded = weights, to_record(weights)
        return self._encoded[1]

    def _pull_untimed(self, message_ids: Collection[str]) -> list[tuple[Message, float]]:
        replies = list(self.grid.pull_messages(list(message_ids)))
        return [(reply, time.monotonic()) for reply in replies]
