"""A node's side of secure aggregation."""

import os
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

from fedpace.common.errors import RunError
from fedpace.common.protocol.messages import Content
from fedpace.common.protocol.secure import (
    KeyRequest,
    KeyResponse,
    Keys,
    Masks,
    ShareHolder,
    ShareRequest,
    ShareResponse,
    UnmaskRequest,
    UnmaskResponse,
)
from fedpace.common.secure.primitives import KeyPair, SeededMask, commitment, derive, self_mask
from fedpace.common.secure.shamir import split


class Stage(IntEnum):
    """The stages of one round, in order."""

    KEYS, SHARES, UPLOAD, UNMASKING = range(4)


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

    def share(self, threshold: int, holders: dict[str, bytes]) -> dict[str, bytes]:
        """Split both secrets, and return each holder's shares, encrypted for it."""
        shares = split(self._own_seed + self._pairwise_seed, threshold, len(holders))
        return {
            holder: self._sealing.seal(holders[holder], self._user, holder, both)
            for holder, both in zip(sorted(holders), shares, strict=True)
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


@dataclass(frozen=True)
class Keyring:
    """The source of a node's keys, and what it has answered with them. It never leaves the node.

    Each stage is answered once. A second answer would reuse a cipher's nonce or a mask, or give
    away both of a user's secrets.
    """

    secret: bytes = field(default_factory=partial(os.urandom, 32), repr=False)
    answered: MutableMapping[str, bytes] = field(default_factory=dict)
    """Each user's latest nonce, followed by a byte for the last stage that it has answered."""

    @property
    def sum_keys(self) -> KeyPair:
        """The key pair with which the node masks its part in a sum over nodes."""
        return KeyPair(derive(self.secret, "sums"))

    def respond(self, task: KeyRequest | ShareRequest | UnmaskRequest) -> Content:
        """Return the response to one stage of the protocol, for all the users that it names."""
        if isinstance(task, KeyRequest):
            return KeyResponse(keys={user: self._new_keys(user) for user in task.users})
        if isinstance(task, ShareRequest):
            sealed = {
                user: self._enter(Stage.SHARES, user, each.keys).share(task.threshold, each.holders)
                for user, each in task.parties.items()
            }
            return ShareResponse(sealed=sealed)
        shares = {
            user: self._enter(Stage.UNMASKING, user, each.keys).reveal(each)
            for user, each in task.parties.items()
        }
        return UnmaskResponse(shares=shares)

    def masks(self, user: str, masks: Masks) -> list[SeededMask]:
        """Return the masks of a user's one upload in this round."""
        return self._enter(Stage.UPLOAD, user, masks.keys).masks(masks.neighbours)

    def _new_keys(self, user: str) -> Keys:
        self.answered[user] = (nonce := os.urandom(16)) + bytes([Stage.KEYS])
        return SecAggClient(self.secret, user, nonce).keys

    def _enter(self, stage: Stage, user: str, keys: Keys) -> SecAggClient:
        if (last := self.answered.get(user, b""))[:-1] != keys.nonce:
            raise RunError("The node has restarted, so the user's keys for this round are lost.")
        if last[-1] >= stage:
            raise RunError("The user has already answered this stage of secure aggregation.")
        self.answered[user] = keys.nonce + bytes([stage])
        return SecAggClient(self.secret, user, keys.nonce)
