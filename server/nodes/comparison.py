"""Refusing nodes that hold different samples under one user id, without seeing a digest of any."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedpace.common.data.user_lists import Indices, as_bits
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import CompareRequest, CompareResponse, NodeInfo
from fedpace.common.protocol.messages import Request, Response
from fedpace.server.nodes.dispatcher import Call, Dispatcher
from fedpace.server.nodes.sharding import UNASSIGNED, ShardAssignment

# To name a user that differs, the shared users are compared in so many groups at a time.
GROUPS = 256


class SilentNodeError(Exception):
    """A node left or timed out. The argument is its number as a holder."""


@dataclass(frozen=True)
class Comparison:
    """Compares each user's data with that of its first holder, unless both read the same files."""

    dispatcher: Dispatcher
    nodes: Sequence[int]
    infos: Sequence[NodeInfo]
    assignment: ShardAssignment
    timeout: float

    def check(self) -> None:
        """Raise InputError for two nodes that disagree about a user."""
        first, stamps = np.full(len(self.assignment.users), UNASSIGNED), set[str]()
        for holder, held in enumerate(self.assignment.held):
            if self.infos[holder].data_stamp in stamps:
                continue
            stamps.add(self.infos[holder].data_stamp)
            for other in sorted(set(first[held].tolist()) - {UNASSIGNED}):
                if self._differing((other, holder), shared := held[first[held] == other], 1):
                    raise self._clash((other, holder), shared)
            first[held[first[held] == UNASSIGNED]] = holder

    def _clash(self, pair: tuple[int, int], shared: Indices) -> InputError:
        groups = self._differing(pair, shared, GROUPS) or [shared]
        more = f" and {'at least ' * (len(shared) > GROUPS)}{len(groups) - 1:,} more" * bool(
            groups[1:]
        )
        while len(groups[0]) > 1:
            groups = self._differing(pair, groups[0], GROUPS) or [groups[0][:1]]
        first, second = sorted(self.infos[holder].name for holder in pair)
        return InputError(
            f"The nodes {first} and {second} hold different data under the user id "
            f"{self.assignment.users[groups[0][0]]!r}{more}. Prepare each site's data with a "
            "--user-prefix of its own."
        )

    def _differing(self, pair: tuple[int, int], users: Indices, count: int) -> list[Indices]:
        """Split the users into up to so many groups, and return those whose data differs."""
        groups = np.array_split(users, min(count, len(users)))
        bits = (as_bits(np.isin(self.assignment.held[holder], users)) for holder in pair)
        once = self._ask(pair, [CompareRequest(users=each, groups=len(groups)) for each in bits])
        ours, theirs = self._ask(pair, [CompareRequest(points=each) for each in reversed(once)])
        return [group for group, a, b in zip(groups, ours, theirs, strict=True) if a != b]

    def _ask(self, pair: tuple[int, int], tasks: list[CompareRequest]) -> list[list[bytes]]:
        calls = (
            Call(self.nodes[holder], partial(Request, task), self.timeout)
            for holder, task in zip(pair, tasks, strict=True)
        )
        replies = sorted(self.dispatcher.as_completed(self.dispatcher.submit(calls)))
        found = []
        for holder, task, (_, body, _) in zip(pair, tasks, replies, strict=True):
            content = body.content if isinstance(body, Response) else None
            if not isinstance(content, CompareResponse) or len(content.points) != task.groups + len(
                task.points
            ):
                raise SilentNodeError(holder)
            found.append(content.points)
        return found
