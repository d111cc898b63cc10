"""The messages of secure aggregation: SecAgg+, by Bell et al. 2020, eprint.iacr.org/2020/704.

Each user is a party. A node keeps nothing between two messages but a secret of its own, from which
and a party's nonce it derives that party's keys again.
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
    """One party's for one round, all public."""

    nonce: Secret
    sealing: Key
    masking: Key
    commitment: Key
    """To the seed of its own mask, by which a wrong reconstruction shows."""


class KeyRequest(Content):
    users: list[str]


class KeyResponse(Content):
    keys: dict[str, Keys]


class Sharer(Content):
    keys: Keys
    holders: dict[str, Key]
    """Its neighbours' sealing keys and its own. The nth in order of id gets share number n."""


class ShareRequest(Content):
    threshold: PositiveInt
    parties: dict[str, Sharer]


class ShareResponse(Content):
    sealed: dict[str, dict[str, Sealed]]
    """By sender, and then by the holder who alone can open it."""


class Masks(Content):
    keys: Keys
    neighbours: dict[str, Key]
    """The masking keys of those who have shared."""


class FixedPoint(Content):
    """How a user's weighted change becomes integers whose sum over the cohort fits 32 bits."""

    weighting: str
    total_weight: PositiveInt
    users: PositiveInt
    range: float
    clip: float | None
    """Of the change's norm, under differential privacy."""


class EncryptedShare(Content):
    sender_key: Key
    sealed: Sealed
    wanted: Literal["own", "pairwise"]
    """The share for the sender's own mask if its work is summed, or else for those that it has
    with its neighbours. A holder so cannot be asked for both."""


class ShareHolder(Content):
    keys: Keys
    parcels: dict[str, EncryptedShare]
    """By sender."""


class UnmaskRequest(Content):
    parties: dict[str, ShareHolder]


class UnmaskResponse(Content):
    shares: dict[str, dict[str, Secret]]
    """By holder, and then by sender."""
