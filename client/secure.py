"""A user's side of secure aggregation."""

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
    self_mask,
    split,
)


class SecAggClient:
    """One user's secrets for one round. They follow from the node's secret and a fresh nonce, and
    are never stored."""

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
    def restore(cls, node_secret: bytes, user: str, keys: Keys) -> Self:
        """Return the client that made those keys earlier in the round."""
        client = cls(node_secret, user, keys.nonce)
        if client.keys != keys:
            raise RunError("The node has restarted, so the user's keys for this round are lost.")
        return client

    def share(self, threshold: int, holders: dict[str, bytes]) -> dict[str, bytes]:
        """Split both secrets, and return each holder's shares, encrypted for it."""
        own, pairwise = (
            split(s, threshold, len(holders)) for s in (self._own_seed, self._pairwise_seed)
        )
        return {
            holder: self._sealing.seal(holders[holder], self._user, holder, first + second)
            for holder, first, second in zip(sorted(holders), own, pairwise, strict=True)
        }

    def masks(self, neighbours: dict[str, bytes]) -> list[SeededMask]:
        """Return the self mask and a pairwise mask for each neighbour."""
        return [self_mask(self._own_seed), *self._masking.pairwise(self._user, neighbours)]

    def reveal(self, holder: ShareHolder) -> dict[str, bytes]:
        """Decrypt and return the one wanted share of each sender."""
        revealed = {}
        for sender, share in holder.shares.items():
            both = self._sealing.open(share.sender_key, sender, self._user, share.sealed)
            revealed[sender] = both[:16] if share.wanted == "own" else both[16:]
        return revealed


def respond(node_secret: bytes, task: KeyRequest | ShareRequest | UnmaskRequest) -> Content:
    """Return the response to one stage of the protocol, for all the users that it names."""
    if isinstance(task, KeyRequest):
        return KeyResponse(
            keys={u: SecAggClient(node_secret, u, os.urandom(16)).keys for u in task.users}
        )
    parties = {
        user: SecAggClient.restore(node_secret, user, each.keys)
        for user, each in task.parties.items()
    }
    if isinstance(task, ShareRequest):
        sealed = {
            u: parties[u].share(task.threshold, each.holders) for u, each in task.parties.items()
        }
        return ShareResponse(sealed=sealed)
    return UnmaskResponse(shares={u: parties[u].reveal(each) for u, each in task.parties.items()})
