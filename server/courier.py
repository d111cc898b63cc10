"""Sending messages over any Flower Grid with a cut-off for each node."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

# Our own grids wait about this long for a reply when pulled. Flower's return at once.
POLL_SECONDS = 0.05


class Courier:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._overdue: dict[str, int] = {}

    def exchange(
        self, messages: Iterable[Message], patience: float, windows: Mapping[int, int] = {}
    ) -> Iterator[Message]:
        """Yield replies as they come. A node has `patience` seconds for each reply in turn, and
        holds at most its window of messages, which bounds the memory of a large cohort."""
        queues: dict[int, deque[Message]] = defaultdict(deque)
        for message in messages:
            queues[message.metadata.dst_node_id].append(message)
        cutoffs: dict[int, float] = {}
        pending: dict[str, int] = {}

        def send(turns: list[int]) -> None:
            nodes, batch = [], []
            for node in turns:
                cutoffs[node] = time.monotonic() + patience
                if queues[node]:
                    nodes.append(node)
                    batch.append(queues[node].popleft())
            if batch:
                pending.update(zip(self.grid.push_messages(batch), nodes, strict=False))

        send([node for node in queues for _ in range(windows.get(node, 1))])
        while pending:
            pulled_at = time.monotonic()
            replies = list(self.grid.pull_messages(list(pending)))
            send([pending.pop(reply.metadata.reply_to_message_id) for reply in replies])
            for message_id, node in list(pending.items()):
                if cutoffs[node] < pulled_at:
                    self._overdue[message_id] = pending.pop(message_id)
            if not replies:
                time.sleep(max(0, pulled_at + POLL_SECONDS - time.monotonic()))
            while replies:
                yield replies.pop()

    def busy_nodes(self) -> set[int]:
        """Those that still owe a reply which missed its cut-off. Such replies end here."""
        if self._overdue:
            for reply in self.grid.pull_messages(list(self._overdue)):
                del self._overdue[reply.metadata.reply_to_message_id]
        return set(self._overdue.values())


def reason_for(reply: Message) -> str:
    """An error reply's text, made safe for a terminal."""
    text = " ".join((reply.error.reason or "no reason given").split())
    return "".join(filter(str.isprintable, text))[:600]
