"""Waiting for a run's nodes, and asking them all before any round."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from fedpace.common.config.sections import Nodes
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import NodeInfo, Terms
from fedpace.common.protocol.messages import Request, Response
from fedpace.server.nodes.dispatcher import Call, Dispatcher
from fedpace.server.nodes.handshake import LONGEST_PAUSE, NewNode, NewNodes, refusal_in
from fedpace.server.nodes.monitor import Monitor
from fedpace.server.nodes.transport import Transport

ATTEMPTS = 3
T = TypeVar("T")


class SilentNodeError(Exception):
    """Nodes left or timed out. The arguments are their numbers as holders."""


@dataclass(frozen=True)
class Holders:
    """The nodes with which a run starts, numbered from 0."""

    dispatcher: Dispatcher
    timeout: float
    nodes: list[int]
    infos: list[NodeInfo]
    users: list[list[str]]

    @property
    def names(self) -> list[str]:
        """Their names, made distinct."""
        return distinct([info.name for info in self.infos])

    def ask(self, requests: Sequence[tuple[int, Request]]) -> list[Response]:
        """Send requests to holders, and return the responses. A refusal ends the start."""
        calls = (Call(self.nodes[n], partial(_same, q), self.timeout) for n, q in requests)
        replies = sorted(self.dispatcher.as_completed(self.dispatcher.submit(calls)))
        bodies = [
            (holder, reply.body) for (holder, _), reply in zip(requests, replies, strict=True)
        ]
        for holder, body in bodies:
            if reason := refusal_in(body):
                raise InputError(f"{reason} (node {self.infos[holder].name})")
        if silent := [holder for holder, body in bodies if not isinstance(body, Response)]:
            raise SilentNodeError(*silent)
        return [body for _, body in bodies if isinstance(body, Response)]


class Lobby:
    """The nodes that have connected, before they are given users."""

    def __init__(
        self, transport: Transport, limits: Nodes, terms: Terms, monitor: Monitor | None = None
    ) -> None:
        self.dispatcher, self._limits = Dispatcher(transport, monitor), limits
        self.new_nodes = NewNodes(self.dispatcher, limits.wait, terms)
        self.give_up = time.monotonic() + limits.wait

    def start(self, expected: int | None, work: Callable[[Holders], T]) -> T:
        """Wait for `expected` nodes, or take those that are there, and do some work with them. If
        one falls silent, the others wait for it or its replacement, and the work starts again."""
        failures = Counter[str]()
        while True:
            found = self.wait_for(expected)
            # By speed first, so the same users are slow in every run, whatever the nodes' names.
            nodes = sorted(found, key=lambda node: _rank(found[node].info))
            infos, users = [found[n].info for n in nodes], [found[n].users for n in nodes]
            try:
                result = work(Holders(self.dispatcher, self._limits.timeout, nodes, infos, users))
                break
            except SilentNodeError as error:
                silent = set(error.args)
            failures.update({infos[holder].name for holder in silent})
            ((name, count),) = failures.most_common(1)
            if count == ATTEMPTS:
                raise InputError(
                    f"The node {name} left or timed out {ATTEMPTS} times while it got ready. See "
                    "its output, or raise nodes.timeout."
                )
            # Its timeout may have used up the wait, and it needs a moment to be asked again.
            soon = time.monotonic() + min(self._limits.wait, LONGEST_PAUSE)
            self.give_up = max(self.give_up, soon)
            for holder in silent:
                self.new_nodes.retry(nodes[holder])
        for node in nodes:
            del self.new_nodes.waiting[node]
        return result

    def wait_for(self, expected: int | None) -> dict[int, NewNode]:
        """Return so many nodes that have described themselves, or else all that are there."""
        new_nodes = self.new_nodes
        while True:
            new_nodes.ask(self.dispatcher.connected())
            self.dispatcher.poll()
            for refusal in new_nodes.collect():
                raise InputError(refusal)
            out_of_time = time.monotonic() > self.give_up
            enough = len(new_nodes.waiting) >= (expected or 1)
            if enough and (expected or out_of_time or not new_nodes.asked):
                return dict(list(new_nodes.waiting.items())[:expected])
            if out_of_time:
                raise InputError(
                    f"Only {len(new_nodes.waiting)} of {expected or 1} nodes joined within "
                    f"{self._limits.wait:g} s. Start the others, or raise nodes.wait."
                )


def distinct(names: list[str]) -> list[str]:
    """Return the names, with a number after any that came before."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}#{count}" if count > 1 else name for count in range(1, len(names) + 1))
        found[next(each for each in numbered if each not in found)] = None
    return list(found)


def _rank(info: NodeInfo) -> tuple[float, float, str]:
    return info.step_rate or 0, info.width or 1, info.name


def _same(request: Request) -> Request:
    return request
