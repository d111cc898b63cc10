"""A user as a party to secure aggregation."""

import os
from typing import Self

from fedpace.common.errors import RunError
from fedpace.common.protocol.messages import Content
from fedpace.common.protocol.secure import (
    KeyRequest,
    KeyResponse,
    Keys,
    ShareHolder,
    ShareRequest,
    ShareResponse,
    UnmaskRequest,
    UnmaskResponse,
)
from fedpace.common.secure.primitives import (
    KeyPair,
    SeededMask,
    commitment,
    derive,
    own_mask,
    split,
)


class SecAggClient:
    """For one round. Its secrets follow from the node's and a fresh nonce, and are never stored."""

    def __init__(self, node_secret: bytes, user: str, nonce: bytes) -> None:
        sealing, self._pairwise_seed, self._own_seed = (
            derive(node_secret, user, nonce.hex(), purpose)
            for purpose in ("sealing", "pairwise", "own")
        )
        self._user, self._sealing = user, KeyPair(sealing)
        self._masking = KeyPair(self._pairwise_seed)
        self.keys = Keys(
            nonce=nonce,
            sealing=self._sealing.public,
            masking=self._masking.public,
            commitment=commitment(self._own_seed),
        )

    @classmethod
    def again(cls, node_secret: bytes, user: str, keys: Keys) -> Self:
        party = cls(node_secret, user, keys.nonce)
        if party.keys != keys:
            raise RunError("The user's keys for this round went with an earlier node.")
        return party

    def share(self, threshold: int, holders: dict[str, bytes]) -> dict[str, bytes]:
        own, pairwise = (
            split(s, threshold, len(holders)) for s in (self._own_seed, self._pairwise_seed)
        )
        return {
            holder: self._sealing.seal(holders[holder], self._user, holder, first + second)
            for holder, first, second in zip(sorted(holders), own, pairwise, strict=True)
        }

    def masks(self, neighbours: dict[str, bytes]) -> list[SeededMask]:
        return [own_mask(self._own_seed), *self._masking.pairwise(self._user, neighbours)]

    def reveal(self, held: ShareHolder) -> dict[str, bytes]:
        shares = {}
        for sender, parcel in held.parcels.items():
            both = self._sealing.open(parcel.sender_key, sender, self._user, parcel.sealed)
            shares[sender] = both[:16] if parcel.wanted == "own" else both[16:]
        return shares


def answer(node_secret: bytes, task: KeyRequest | ShareRequest | UnmaskRequest) -> Content:
    if isinstance(task, KeyRequest):
        return KeyResponse(
            keys={u: SecAggClient(node_secret, u, os.urandom(16)).keys for u in task.users}
        )
    parties = {
        user: SecAggClient.again(node_secret, user, each.keys)
        for user, each in task.parties.items()
    }
    if isinstance(task, ShareRequest):
        sealed = {
            u: parties[u].share(task.threshold, each.holders) for u, each in task.parties.items()
        }
        return ShareResponse(sealed=sealed)
    return UnmaskResponse(shares={u: parties[u].reveal(each) for u, each in task.parties.items()})
