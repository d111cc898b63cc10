"""The nodes that have connected and said what they hold, and serve nobody yet."""

import hashlib
import time
from collections import Counter
from typing import NamedTuple

from fedpace.common.data import user_lists
from fedpace.common.protocol.handshake import InfoRequest, NodeInfo
from fedpace.common.protocol.messages import MALFORMED, Request, Response, RpcFailure
from fedpace.server.nodes.errands import Errands
from fedpace.server.nodes.transport import Transport

# A node that fails is greeted again after a pause, which doubles each time.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0


class Newcomer(NamedTuple):
    hello: NodeInfo
    users: list[str]
    """The very same list for nodes that hold the same users."""


class Lobby:
    def __init__(self, transport: Transport, patience: float) -> None:
        self.waiting: dict[int, Newcomer] = {}
        self.greetings = Errands(transport, patience)
        self._known: set[int] = set()
        self._failures, self._due = Counter[int](), dict[int, float]()
        self._lists: dict[bytes, list[str]] = {}

    def update(self, connected: set[int]) -> list[str]:
        """Greet newcomers and forget those who left. Gives the reasons of any that refused."""
        now = time.monotonic()
        due = {node for node, moment in self._due.items() if moment <= now}
        self._due = {node: moment for node, moment in self._due.items() if node not in due}
        self.greetings.ask(sorted(connected - (self._known - due)), Request(InfoRequest()))
        self._known, refusals = connected, []
        for node, body in self.greetings.ended().items():
            if isinstance(found := self._read(body), Newcomer):
                self.waiting[node] = found
                continue
            self.ask_again(node)
            if reason := refusal_in(found):
                refusals.append(f"A node cannot take part. {reason}")
        self.waiting = {node: found for node, found in self.waiting.items() if node in connected}
        return refusals

    def ask_again(self, node: int) -> None:
        """For a node whose handshake has failed at any stage."""
        self.waiting.pop(node, None)
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self._failures[node], 10))
        self._failures[node] += 1
        self._due[node] = time.monotonic() + pause

    def _read(self, body: Response | RpcFailure) -> Newcomer | RpcFailure:
        if isinstance(body, RpcFailure):
            return body
        try:
            (array,) = body.arrays
            if (key := hashlib.sha256(array.tobytes()).digest()) not in self._lists:
                self._lists[key] = user_lists.from_array(array)
        except ValueError:
            return MALFORMED
        assert isinstance(body.content, NodeInfo)
        return Newcomer(body.content, self._lists[key])


def refusal_in(body: Response | RpcFailure) -> str | None:
    """None for an answer, and for a node that left or hung."""
    if isinstance(body, Response) or body.cause in ("gone", "late"):
        return None
    foreign = "Its answer is not that of this release's fedpace ClientApp."
    return foreign if body.cause == "malformed" else body.reason
