"""Which node fills each slot now. It is neither fixed for a run nor part of a checkpoint."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from fedpace.common.config import Config
from fedpace.common.console import WarningLog
from fedpace.common.errors import RunError
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.courier import Courier, Reply
from fedpace.server.nodes.lobby import Lobby
from fedpace.server.nodes.post import Post
from fedpace.server.nodes.replacements import Replacements
from fedpace.server.nodes.transport import POLL_SECONDS, Transport
from fedpace.server.population import Population, Shard
from fedpace.server.storage.arrays import SpilledArrays


class NodeRequest(NamedTuple):
    slot: Shard
    question: Request
    correction: SpilledArrays | None = None
    """The question's, where a whole cohort's are worked out before any is sent."""

    def complete(self) -> Request:
        """Once only."""
        if self.correction is None:
            return self.question
        return replace(self.question, correction=self.correction.take()[0])


class NodeRegistry:
    def __init__(
        self,
        transport: Transport,
        courier: Courier,
        lobby: Lobby,
        config: Config,
        population: Population,
        seats: dict[str, int],
        notes: WarningLog,
    ) -> None:
        """`seats` has the node in each slot, by the slot's name."""
        self._transport, self._courier, self._lobby = transport, courier, lobby
        self._slots, self._seats, self._notes = population.slots, seats, notes
        self._wait, self._lanes = config.nodes.wait, population.lanes
        self._replacements = Replacements(transport, lobby, config, population, notes)
        self._busy: set[int] = set()
        self.post = Post(transport, courier)

    def absence(self, slot: Shard) -> Literal["vacant", "busy"] | None:
        """Why a slot's users cannot be asked now. Not waiting for it keeps rounds quick."""
        if slot.name not in self._seats:
            return "vacant"
        return "busy" if self._seats[slot.name] in self._busy else None

    def addressed(self, requests: Sequence[NodeRequest]) -> list[tuple[int, Request]]:
        """None of them may be for a slot that is absent."""
        return [(self._seats[request.slot.name], request.complete()) for request in requests]

    def exchange(self, requests: Sequence[NodeRequest], patience: float) -> Iterator[Reply]:
        # One call's questions more than a node has workers, so that none of them waits for us.
        # Only a node in this process fills its lanes.
        windows = {
            self._seats[slot.name]: (slot.hello.workers + 1)
            * (1 if slot.hello.is_device else self._lanes)
            for slot, *_ in requests
        }
        nodes = [self._seats[request.slot.name] for request in requests]
        return self._courier.exchange(nodes, lambda at: requests[at].complete(), patience, windows)

    def send(self, request: NodeRequest, patience: float) -> int:
        """By `post`, which gives the receipt. The slot may not be absent."""
        ((node, question),) = self.addressed([request])
        return self.post.send(node, question, patience, 3 * request.slot.hello.workers)

    def anyone_connected(self) -> bool:
        return not self._transport.connected().isdisjoint(self._seats.values())

    def wait_for_anyone(self) -> None:
        """Look around, and wait only if nobody at all can work."""
        give_up = time.monotonic() + self._wait
        self.look_around()
        while all(map(self.absence, self._slots)):
            if time.monotonic() > give_up and not self._replacements.warming:
                raise RunError(f"Every node is gone, and none came back within {self._wait:g} s.")
            time.sleep(POLL_SECONDS)
            self.look_around()

    def look_around(self) -> None:
        """Notice who left, who came back and who is still busy."""
        # First, or a node that leaves meanwhile would seem to be there and free.
        self._busy = self._courier.busy_nodes()
        connected = self._transport.connected()
        for name, node in list(self._seats.items()):
            if node not in connected:
                del self._seats[name]
                self._notes.add(f"The node {name} left. Its users are lost until it returns.")
        self._notes.add(*self._lobby.update(connected))
        vacant = [slot for slot in self._slots if slot.name not in self._seats]
        for node, newcomer in list(self._lobby.waiting.items()):
            # Otherwise it stays in line: after a network cut its old connection may still be up.
            if self._replacements.offer(node, newcomer, vacant):
                del self._lobby.waiting[node]
        self._seats |= self._replacements.ready(connected)
