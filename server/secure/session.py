"""Secure aggregation for one round: keys and shares before the training, and unmasking after it."""

from collections import defaultdict
from collections.abc import Set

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
from fedpace.common.secure.primitives import KeyPair, SeededMask, combine, commitment, own_mask
from fedpace.server.rounds.round import Round
from fedpace.server.secure.graph import Graph
from fedpace.server.secure.stages import Stages

# On the wire: a party's `Keys`, one public key, and one share.
KEYS_BYTES, KEY_BYTES, SHARE_BYTES = 112, 32, 16


class SkipError(Exception):
    """Why the round's sum stays masked."""


class Session:
    def __init__(self, now: Round, graph: Graph) -> None:
        self._graph, self.stages = graph, Stages(now, max(map(len, graph.holders.values())))
        self._keys = self._gather_keys()
        self._holders = {
            user: sorted(holders)
            for user in self._keys
            if len(holders := graph.holders[user] & self._keys.keys()) >= graph.threshold
        }
        self._sealed = self._gather_shares()

    def masks(self, user: str) -> Masks | None:
        """None for one who was lost before it had shared."""
        if user not in self._sealed:
            return None
        others = (n for n in self._holders[user] if n != user and n in self._sealed)
        return Masks(keys=self._keys[user], neighbours={n: self._keys[n].masking for n in others})

    def unmask(self, summed: Set[str], present: Set[str]) -> list[SeededMask]:
        """What turns the sum of those users' uploads into that of their work. Of anybody else only
        the pairwise masks are recovered, so a reply that came late keeps its own mask for good."""
        graph, present = self._graph, present & self._sealed.keys()
        if len(summed) < graph.threshold:
            raise SkipError(f"fewer than {graph.threshold} users' work came")
        if not graph.is_connected(summed):
            raise SkipError("the users who were left fell into groups whose own sums would show")
        needed = [user for user in self._sealed if graph.holders[user] & summed]
        too_few = SkipError(f"fewer than {graph.threshold} holders of a user's shares were left")
        if any(len(present.intersection(self._holders[u])) < graph.threshold for u in needed):
            raise too_few
        shares, masks = self._gather_openings(needed, summed, present), []
        for user in needed:
            if len(shares[user]) < graph.threshold:
                raise too_few
            masks += self._undoing(
                user, combine(dict(sorted(shares[user].items())[: graph.threshold])), summed
            )
        return masks

    def _gather_keys(self) -> dict[str, Keys]:
        replies = self.stages.ask(
            self._graph.holders, lambda users: KeyRequest(users=users), KeyResponse
        )
        keys = {u: reply.keys[u] for users, reply in replies for u in users if u in reply.keys}
        self.stages.charge(dict.fromkeys(keys, (0, KEYS_BYTES)))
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
            for users, reply in self.stages.ask(self._holders, task, ShareResponse)
            for user in users
            if sorted(reply.sealed.get(user, ())) == self._holders[user]
        }
        # Both of each neighbour's keys are counted here, though one comes with the model.
        self.stages.charge(
            {u: (2 * KEY_BYTES * len(s), SEALED_BYTES * len(s)) for u, s in sealed.items()}
        )
        return dict(sorted(sealed.items()))

    def _gather_openings(
        self, needed: list[str], summed: Set[str], present: Set[str]
    ) -> dict[str, dict[int, bytes]]:
        """By sender, and then by the share's number."""
        parcels = defaultdict[str, dict[str, EncryptedShare]](dict)
        for sender in needed:
            for holder in sorted(present & set(self._holders[sender])):
                parcels[holder][sender] = EncryptedShare(
                    sender_key=self._keys[sender].sealing,
                    sealed=self._sealed[sender][holder],
                    wanted="own" if sender in summed else "pairwise",
                )

        def task(users: list[str]) -> UnmaskRequest:
            return UnmaskRequest(
                parties={u: ShareHolder(keys=self._keys[u], parcels=parcels[u]) for u in users}
            )

        shares, sizes = defaultdict[str, dict[int, bytes]](dict), {}
        for users, reply in self.stages.ask(parcels, task, UnmaskResponse):
            for holder in users:
                opened = reply.shares.get(holder, {})
                for sender in parcels[holder].keys() & opened.keys():
                    shares[sender][self._holders[sender].index(holder) + 1] = opened[sender]
                sizes[holder] = SEALED_BYTES * len(opened), SHARE_BYTES * len(opened)
        self.stages.charge(sizes)
        return shares

    def _undoing(self, user: str, seed: bytes, summed: Set[str]) -> list[SeededMask]:
        keys = self._keys[user]
        if user in summed and commitment(seed) == keys.commitment:
            return [(own_mask(seed)[0], -1)]
        if user not in summed and (pair := KeyPair(seed)).public == keys.masking:
            # What the missing user would have added cancels what its neighbours did.
            neighbours = self._graph.holders[user] & summed
            return pair.pairwise(user, {n: self._keys[n].masking for n in neighbours})
        raise SkipError("a user's shares did not give its secret")
