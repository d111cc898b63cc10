"""Assigning each user to one of the nodes that hold it."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from fedpace.common.data.user_lists import Indices, Mask, among
from fedpace.common.seeding import stream
from fedpace.server.population import union

UNASSIGNED = -1


class ShardAssignment(NamedTuple):
    """Which node serves each user. Nodes are numbered as holders, from 0."""

    users: list[str]
    """All users that any node holds, sorted."""
    held: list[Indices]
    """For each holder, the indices of its users among those."""
    owners: Indices
    """For each user, the holder that serves it."""

    def assigned(self, holder: int) -> Mask:
        """Return which of a holder's users it serves."""
        return np.asarray(self.owners[self.held[holder]] == holder)


def assign_shards(
    holdings: Sequence[list[str]], seed: int, only: Set[str] | None = None
) -> ShardAssignment:
    """Give each user to exactly one of its holders, evenly among those with the same users."""
    users, held = union(holdings)
    wanted = np.ones(len(users), bool)
    if only is not None:
        wanted = np.fromiter(map(only.__contains__, users), bool, len(users))
    # Users who have the same holders form a group.
    group_of, holders = np.zeros(len(users), np.intp), [list[int]()]
    for holder, indices in enumerate(indices_held[wanted[indices_held]] for indices_held in held):
        before = np.flatnonzero(np.bincount(group_of[indices]))
        group_of[indices] = len(holders) + np.searchsorted(before, group_of[indices])
        holders += [[*holders[group], holder] for group in before]
    owners, order = np.full(len(users), UNASSIGNED), np.argsort(group_of, kind="stable")
    for group in np.split(order, 1 + np.flatnonzero(np.diff(group_of[order]))):
        if len(group) and (members := holders[group_of[group[0]]]):
            shuffled = group[stream(seed, "dealing").permutation(len(group))]
            owners[shuffled] = np.take(members, np.arange(len(group)) % len(members))
    return ShardAssignment(users, held, owners)


def users_by_node(holdings: Sequence[list[str]], seed: int) -> list[list[str]]:
    """Return the users that each holder serves, by name."""
    found = assign_shards(holdings, seed)
    return [among(found.users, found.owners == holder) for holder in range(len(holdings))]
