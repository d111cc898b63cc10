"""A run's users, as their nodes described them, and the slot that serves each."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import DIGEST_BYTES
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Indices, Mask, among, as_bits, index_of
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.partition import WeightPartition
from fedpace.common.model.weights import layout, size_in_bytes
from fedpace.common.protocol.handshake import NodeInfo, SetupResponse, UserStats
from fedpace.common.protocol.messages import ModelSpec

V = TypeVar("V")
W = TypeVar("W")
USERS_AT_ONCE = 2**14


class ByUser(Mapping[str, V], Generic[V]):
    """One of a few values for each user, in far less time and memory than a dictionary takes."""

    def __init__(self, users: list[str], choices: Sequence[V], numbers: Indices) -> None:
        """The users are sorted, and each has a number among the choices."""
        self.users, self.choices, self.numbers = users, choices, numbers

    def __getitem__(self, user: str) -> V:
        if (place := index_of(self.users, user)) is None:
            raise KeyError(user)
        return self.choices[int(self.numbers[place])]

    def column(self, pick: Callable[[V], W]) -> Iterator[W]:
        """Something of each user's value, in order."""
        return map(list(map(pick, self.choices)).__getitem__, self.numbers.tolist())

    def __iter__(self) -> Iterator[str]:
        return iter(self.users)

    def __len__(self) -> int:
        return len(self.users)


@dataclass(frozen=True, eq=False)
class Shard:
    """A share of the users, with what its first node said. Another node may fill it later."""

    name: str
    hello: NodeInfo
    survey: SetupResponse
    held: list[str]
    """All of that node's users."""
    dealt: Mask
    """Which of them it serves."""


@dataclass(frozen=True, eq=False)
class Population:
    slot_of: ByUser[Shard]
    census: UserStats
    """In the order of `users`."""
    schema: Schema
    model_name: str
    model: GlobalModel
    use: ModelSpec
    class_weights: list[float] | None

    @property
    def users(self) -> list[str]:
        return self.slot_of.users

    @property
    def slots(self) -> Sequence[Shard]:
        return self.slot_of.choices

    def served_by(self, slot: Shard) -> Mask:
        return np.asarray(self.slot_of.numbers == self.slots.index(slot))

    @property
    def held_out(self) -> NDArray[np.int64]:
        """Each user's number of validation samples."""
        return np.asarray(self.census.held_out[:, 0])

    @cached_property
    def trains(self) -> Mask:
        return np.asarray(self.census.sizes[:, 0] > self.held_out)

    @cached_property
    def trainable(self) -> list[str]:
        return among(self.users, self.trains)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Samples to train on, for those who have any."""
        sizes = (self.census.sizes[:, 0] - self.held_out)[self.trains]
        return dict(zip(self.trainable, sizes.tolist(), strict=True))

    @cached_property
    def sharing(self) -> WeightPartition:
        return WeightPartition(self.model.trainable, self.use.personal)

    @cached_property
    def model_bytes(self) -> int:
        """Of what a user has to download."""
        return size_in_bytes(layout(self.sharing.shared(self.model.initial_weights())))

    @cached_property
    def holder_of_all(self) -> tuple[Shard, bytes] | None:
        """With a bit for each user that it holds, which says whether that one trains."""
        for slot in self.slots:
            if len(slot.held) >= len(self.users) and set(slot.held).issuperset(self.users):
                return slot, as_bits(np.fromiter(map(self.sizes.__contains__, slot.held), bool))
        return None

    @cached_property
    def lanes(self) -> int:
        """The same on every node, since a user's low bits may depend on it."""
        return min(slot.survey.lanes for slot in self.slots)

    @property
    def on_real_devices(self) -> bool:
        return all(slot.hello.is_device for slot in self.slots)

    def fingerprint(self) -> str:
        return fingerprint(self.schema, self.users, self.census.digests)


def fingerprint(schema: Schema, users: list[str], digests: NDArray[np.uint8]) -> str:
    """Of the content, so it is the same however the users are spread over files. It is the digest
    of the JSON of [meaning, {user: digest}], made a piece at a time."""
    meaning: list[object] = [
        schema.shape,
        schema.classes,
        schema.vocabulary,
        schema.light_background,
    ]
    if schema.task != "classification":
        meaning.append(repr(schema.target_scaling))
    whole = hashlib.sha256(f"[{json.dumps(meaning)}, {{".encode())
    for start in range(0, len(users), USERS_AT_ONCE):
        part = slice(start, start + USERS_AT_ONCE)
        texts = digests[part].tobytes().hex(" ", DIGEST_BYTES).split()
        members = json.dumps(dict(zip(users[part], texts, strict=True)))[1:-1]
        whole.update(f"{', ' * bool(start)}{members}".encode())
    whole.update(b"}]")
    return whole.hexdigest()
