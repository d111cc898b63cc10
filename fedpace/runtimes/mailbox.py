"""What our grids share: message ids, and replies that wait to be pulled."""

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

from fedpace.server.nodes.transport import POLL_SECONDS


def empty_context(node_id: int = 0) -> Context:
    return Context(run_id=1, node_id=node_id, node_config={}, state=RecordDict(), run_config={})


class MailboxGrid(Grid):
    def __init__(self) -> None:
        # Outside Flower's own runtimes nobody else sets these, and no Message can be made.
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self._run = Run.create_empty(run_id=1)
        self._ids = itertools.count(1)
        self._replies: dict[str, tuple[Message, float]] = {}
        self._arrival = threading.Condition()

    @abstractmethod
    def send(self, message: Message) -> None:
        """Start a message on its way. Exactly one reply to it must be delivered."""

    def deliver(self, reply: Message) -> None:
        with self._arrival:
            self._replies[reply.metadata.reply_to_message_id] = reply, time.monotonic()
            self._arrival.notify_all()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.send(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [reply for reply, _ in self.pull_timed(message_ids)]

    def pull_timed(self, message_ids: Iterable[str]) -> list[tuple[Message, float]]:
        """Each reply with the moment at which it arrived."""
        wanted = set(message_ids)
        with self._arrival:
            self._arrival.wait_for(lambda: wanted & self._replies.keys(), POLL_SECONDS)
            return [self._replies.pop(found) for found in wanted & self._replies.keys()]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, replies = self.push_messages(messages), list[Message]()
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while len(replies) < len(ids) and time.monotonic() < end:
            replies += self.pull_messages(ids)
        return replies

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run
