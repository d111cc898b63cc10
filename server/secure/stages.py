"""One of the protocol's extra trips, for many users at once, and what it costs the clock."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

from fedpace.common.protocol.messages import Content, Request, Response
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.rounds.round import Round

R = TypeVar("R", bound=Content)
# Beside the grace: for each user, the square of its holders in these, as sharing takes that long.
PATIENCE_SECONDS = 1e-3


class Stages:
    def __init__(self, now: Round, holders: int) -> None:
        self._now, self._holders = now, holders
        self.seconds, self.bytes = 0.0, 0

    def ask(
        self, users: Collection[str], task_for: Callable[[list[str]], Content], kind: type[R]
    ) -> list[tuple[list[str], R]]:
        """One message for each worker of each node. Gives those answered, with their users."""
        now, by_slot = self._now, defaultdict(list)
        slots, config = now.federation.population.slot_of, now.config
        for user in sorted(users):
            by_slot[slots[user].name].append(user)
        groups = [
            own[worker :: slot.hello.workers]
            for own in by_slot.values()
            if not now.roster.absence(slot := slots[own[0]])
            for worker in range(min(slot.hello.workers, len(own)))
        ]
        requests = [NodeRequest(slots[group[0]], Request(task_for(group))) for group in groups]
        work = max(map(len, groups), default=0) * self._holders**2 * PATIENCE_SECONDS
        is_hurried = config.stragglers.deadline and now.federation.is_measured
        patience = config.stragglers.grace + work if is_hurried else config.nodes.timeout
        start, found = time.monotonic(), []
        for position, body, _ in now.roster.exchange(requests, patience):
            if isinstance(body, Response) and isinstance(body.content, kind):
                found.append((groups[position], body.content))
        if len(found) < len(requests):
            now.roster.look_around()
        if now.federation.is_measured and not now.federation.fleet:
            self.seconds += time.monotonic() - start
        return found

    def charge(self, sizes: dict[str, tuple[int, int]]) -> None:
        """Takes each user's bytes down and up. On a fleet the stage ends with the slowest link."""
        self.bytes += sum(map(sum, sizes.values()))
        if fleet := self._now.federation.fleet:
            trips = (fleet.link_seconds(user, *each) for user, each in sizes.items())
            self.seconds += max(trips, default=0)
