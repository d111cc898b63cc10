"""The messages of secure aggregation: SecAgg+, by Bell et al. 2020, eprint.iacr.org/2020/704.

Each user is a party. A node derives a party's keys again for each message, from a secret of its own
and the party's nonce.
"""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fedpace.common.protocol.messages import Content

Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Secret = Annotated[bytes, Field(min_length=16, max_length=16)]
SEALED_BYTES = 48
"""Two shares and a tag."""
Sealed = Annotated[bytes, Field(min_length=SEALED_BYTES, max_length=SEALED_BYTES)]


class Keys(Content):
    """One user's public keys for one round."""

    nonce: Secret
    sealing: Key
    masking: Key
    commitment: Key
    """A commitment to the seed of its self mask, which reveals a wrong reconstruction."""


class KeyRequest(Content):
    """The first stage: the request for users' public keys."""

    users: list[str]


class KeyResponse(Content):
    """Those keys, by user."""

    keys: dict[str, Keys]


class Sharer(Content):
    """A user who is to split its secrets, and the holders of the shares."""

    keys: Keys
    holders: dict[str, Key]
    """The encryption keys of its neighbours and itself. The nth in order of id gets share n."""


class ShareRequest(Content):
    """The second stage: the request that users split their secrets."""

    threshold: PositiveInt
    parties: dict[str, Sharer]


class ShareResponse(Content):
    """The encrypted shares."""

    sealed: dict[str, dict[str, Sealed]]
    """By sender, and then by the holder who alone can open it."""


class Masks(Content):
    """What a user needs to mask its update."""

    keys: Keys
    neighbours: dict[str, Key]
    """The masking keys of the neighbours who have shared their secrets."""


class FixedPoint(Content):
    """How a user's weighted delta becomes integers whose sum over the cohort fits 32 bits."""

    weighting: str
    total_weight: PositiveInt
    users: PositiveInt
    range: float
    clip: float | None
    """The bound on the delta's norm, under differential privacy."""
    votes: bool = False
    """Whether the sum counts the deltas that were clipped, for an adaptive clip."""
    per_step: bool = False
    """Whether the delta is divided by its effective steps, for FedNova."""
    variates: "FixedPoint | None" = None
    """For SCAFFOLD, the encoding of a second vector: the delta for each effective step."""


class SumMasks(Content):
    """How one part of a sum over nodes is masked. A node masks it with each of some other parts."""

    nonce: Secret
    part: int
    others: dict[int, Key]
    """The public keys of those parts' nodes."""


class EncryptedShare(Content):
    """One sender's two shares for one holder, and which of them to reveal."""

    sender_key: Key
    sealed: Sealed
    wanted: Literal["own", "pairwise"]
    """The share of the sender's self mask if its update is summed, or else that of its pairwise
    masks. A holder can therefore not be asked for both."""


class ShareHolder(Content):
    """A user who is to reveal shares that it holds."""

    keys: Keys
    shares: dict[str, EncryptedShare]
    """The shares, by sender."""


class UnmaskRequest(Content):
    """The last stage: the request that holders reveal their shares."""

    parties: dict[str, ShareHolder]


class UnmaskResponse(Content):
    """The revealed shares."""

    shares: dict[str, dict[str, Secret]]
    """By holder, and then by sender."""
