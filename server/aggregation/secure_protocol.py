"""The server's side of SecAgg+: keys and shares before the training, and unmasking after it."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Set
from typing import TypeVar

from fedpace.common.protocol.messages import Content, Request, Response
from fedpace.common.protocol.secure import (
    SEALED_BYTES,
    EncryptedShare,
    KeyRequest,
    KeyResponse,
    Keys,
    Masks,
    ShareHolder,
    Sharer,
    ShareRequest,
    ShareResponse,
    UnmaskRequest,
    UnmaskResponse,
)
from fedpace.common.secure.primitives import KeyPair, SeededMask, commitment, self_mask
from fedpace.common.secure.shamir import combine
from fedpace.server.aggregation.secure_graph import Graph
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRequest

R = TypeVar("R", bound=Content)
# On the wire: a user's `Keys`, one public key, and one share.
KEYS_BYTES, KEY_BYTES, SHARE_BYTES = 112, 32, 16
# Sharing takes a user far less than this for each of its holders.
SHARING_SECONDS = 0.02


class SkipError(Exception):
    """The reason why a round's sum stays masked."""


class Session:
    """The protocol's three extra exchanges in one round, and their cost in time and bytes."""

    def __init__(self, federation: Federation, graph: Graph) -> None:
        self._federation, self._graph = federation, graph
        self.seconds, self.bytes, self._wall_seconds = 0.0, 0, 0.0

    def share_keys(self) -> None:
        """Gather the users' keys, and then the encrypted shares of their secrets."""
        self._keys = self._gather_keys()
        self._holders = {
            user: sorted(holders)
            for user in self._keys
            if len(holders := self._graph.holders[user] & self._keys.keys())
            >= self._graph.threshold
        }
        self._sealed = self._gather_shares()

    def masks(self, user: str) -> Masks | None:
        """Return what a user needs to mask its update, or None if it was lost before it had
        shared."""
        if user not in self._sealed:
            return None
        others = (n for n in self._holders[user] if n != user and n in self._sealed)
        return Masks(keys=self._keys[user], neighbours={n: self._keys[n].masking for n in others})

    def unmask(self, summed: Set[str], present: Set[str]) -> list[SeededMask]:
        """Return the masks that turn the sum of those users' uploads into that of their updates. Of
        other users only the pairwise masks are recovered, so a late reply keeps its self mask for
        good."""
        graph, present = self._graph, present & self._sealed.keys()
        if not graph.is_connected(summed):
            raise SkipError(
                "the remaining users form separate groups, whose sums would be revealed"
            )
        needed = [user for user in self._sealed if graph.holders[user] & summed]
        too_few = SkipError(f"fewer than {graph.threshold} holders of a user's shares were left")
        if any(len(present.intersection(self._holders[u])) < graph.threshold for u in needed):
            raise too_few
        shares, masks = self._gather_revealed(needed, summed, present), []
        for user in needed:
            if len(shares[user]) < graph.threshold:
                raise too_few
            masks += self._masks_of(
                user, combine(dict(sorted(shares[user].items())[: graph.threshold])), summed
            )
        return masks

    def _gather_keys(self) -> dict[str, Keys]:
        replies = self._ask(self._graph.holders, lambda users: KeyRequest(users=users), KeyResponse)
        keys = {u: reply.keys[u] for users, reply in replies for u in users if u in reply.keys}
        self._charge(dict.fromkeys(keys, (0, KEYS_BYTES)))
        return dict(sorted(keys.items()))

    def _gather_shares(self) -> dict[str, dict[str, bytes]]:
        def sharer(user: str) -> Sharer:
            holders = {holder: self._keys[holder].sealing for holder in self._holders[user]}
            return Sharer(keys=self._keys[user], holders=holders)

        def task(users: list[str]) -> ShareRequest:
            return ShareRequest(
                threshold=self._graph.threshold, parties={u: sharer(u) for u in users}
            )

        sealed = {
            user: reply.sealed[user]
            for users, reply in self._ask(self._holders, task, ShareResponse)
            for user in users
            if sorted(reply.sealed.get(user, ())) == self._holders[user]
        }
        # Both of each neighbour's keys are counted here, though one comes with the model.
        self._charge(
            {u: (2 * KEY_BYTES * len(s), SEALED_BYTES * len(s)) for u, s in sealed.items()}
        )
        return dict(sorted(sealed.items()))

    def _gather_revealed(
        self, needed: list[str], summed: Set[str], present: Set[str]
    ) -> dict[str, dict[int, bytes]]:
        """Return the revealed shares, by sender and then by the share's number."""
        wanted_shares = defaultdict[str, dict[str, EncryptedShare]](dict)
        for sender in needed:
            for holder in sorted(present & set(self._holders[sender])):
                wanted_shares[holder][sender] = EncryptedShare(
                    sender_key=self._keys[sender].sealing,
                    sealed=self._sealed[sender][holder],
                    wanted="own" if sender in summed else "pairwise",
                )

        def task(users: list[str]) -> UnmaskRequest:
            return UnmaskRequest(
                parties={u: ShareHolder(keys=self._keys[u], shares=wanted_shares[u]) for u in users}
            )

        shares, sizes = defaultdict[str, dict[int, bytes]](dict), {}
        for users, reply in self._ask(wanted_shares, task, UnmaskResponse):
            for holder in users:
                opened = reply.shares.get(holder, {})
                for sender in wanted_shares[holder].keys() & opened.keys():
                    shares[sender][self._holders[sender].index(holder) + 1] = opened[sender]
                sizes[holder] = SEALED_BYTES * len(opened), SHARE_BYTES * len(opened)
        self._charge(sizes)
        return shares

    def _masks_of(self, user: str, seed: bytes, summed: Set[str]) -> list[SeededMask]:
        keys = self._keys[user]
        if user in summed and commitment(seed) == keys.commitment:
            return [(self_mask(seed)[0], -1)]
        if user not in summed and (pair := KeyPair(seed)).public == keys.masking:
            # What the missing user would have added cancels what its neighbours did.
            neighbours = self._graph.holders[user] & summed
            return pair.pairwise(user, {n: self._keys[n].masking for n in neighbours})
        raise SkipError("a user's shares did not give its secret")

    def _ask(
        self, users: Collection[str], content_for: Callable[[list[str]], Content], kind: type[R]
    ) -> list[tuple[list[str], R]]:
        """Send one message to each worker of each node. Return the answers, with their users."""
        nodes, by_shard = self._federation.nodes, defaultdict(list)
        for user in sorted(users):
            by_shard[self._federation.population.shard_of[user]].append(user)
        groups = [
            (shard, members[worker :: shard.info.workers])
            for shard, members in by_shard.items()
            if not nodes.absence(shard)
            for worker in range(min(shard.info.workers, len(members)))
        ]
        holders = max(map(len, self._graph.holders.values()))
        work = max((len(group) for _, group in groups), default=0) * holders * SHARING_SECONDS
        timeout, start, found = self._federation.timing.timeout(work), time.monotonic(), []
        requests = [NodeRequest(shard, Request(content_for(g)), timeout) for shard, g in groups]
        for index, body, _ in nodes.exchange(requests):
            if isinstance(body, Response) and isinstance(body.content, kind):
                found.append((groups[index][1], body.content))
        if len(found) < len(requests):
            nodes.refresh()
        self._wall_seconds = time.monotonic() - start
        return found

    def _charge(self, sizes: dict[str, tuple[int, int]]) -> None:
        """Count the last exchange, given each user's bytes down and up."""
        self.bytes += sum(map(sum, sizes.values()))
        self.seconds += self._federation.timing.exchange_seconds(self._wall_seconds, sizes)
