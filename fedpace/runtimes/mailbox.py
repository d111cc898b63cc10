"""A base class for Flower Grids that run outside Flower's own runtimes."""

import itertools
import math
import threading
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from typing_extensions import override

from fedpace.server.nodes.transport import POLL_SECONDS


def empty_context(node_id: int = 0) -> Context:
    """Return a Flower context with no config and no state."""
    return Context(run_id=1, node_id=node_id, node_config={}, state=RecordDict(), run_config={})


class MailboxGrid(Grid):
    """A grid that numbers messages, and holds their replies until they are pulled."""

    def __init__(self) -> None:
        # Outside Flower's own runtimes nothing sets these, and a Message needs them.
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self._run = Run.create_empty(run_id=1)
        self._ids = itertools.count(1)
        self._replies: dict[str, tuple[Message, float]] = {}
        self._arrival = threading.Condition()

    @abstractmethod
    def send(self, message: Message) -> None:
        """Start sending a message. Exactly one reply to it must later be passed to `deliver`."""

    def deliver(self, reply: Message) -> None:
        """Store a reply with its arrival time, and wake any thread that waits for it."""
        with self._arrival:
            self._replies[reply.metadata.reply_to_message_id] = reply, time.monotonic()
            self._arrival.notify_all()

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.send(message)
        return ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [reply for reply, _ in self.pull_timed(message_ids)]

    def pull_timed(self, message_ids: Iterable[str]) -> list[tuple[Message, float]]:
        """Wait briefly for replies to these messages, and return each with its arrival time."""
        wanted = set(message_ids)
        with self._arrival:
            self._arrival.wait_for(lambda: wanted & self._replies.keys(), POLL_SECONDS)
            return [self._replies.pop(found) for found in wanted & self._replies.keys()]

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, replies = self.push_messages(messages), list[Message]()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while len(replies) < len(ids) and time.monotonic() < deadline:
            replies += self.pull_messages(ids)
        return replies

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @override
    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    @override
    def run(self) -> Run:
        return self._run
