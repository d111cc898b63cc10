"""A run's users, as their nodes described them, and the shard that holds each."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import DIGEST_BYTES
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Indices, Mask, among, as_bits, index_of
from fedpace.common.data.views import View
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.partition import ModelView, shared_view
from fedpace.common.model.weights import layout, size_in_bytes
from fedpace.common.protocol.handshake import LabelStats, NodeInfo, SetupResponse, UserStats
from fedpace.common.protocol.messages import ModelSpec
from fedpace.common.seeding import stream

V = TypeVar("V")
W = TypeVar("W")
USERS_AT_ONCE = 2**14


class ByUser(Mapping[str, V], Generic[V]):
    """A mapping from users to one of a few values, in far less time and memory than a dict."""

    def __init__(self, users: list[str], choices: Sequence[V], numbers: Indices) -> None:
        """Take the sorted users, and the number of each one's value among the choices."""
        self.users, self.choices, self.numbers = users, choices, numbers

    def __getitem__(self, user: str) -> V:
        if (index := index_of(self.users, user)) is None:
            raise KeyError(user)
        return self.choices[int(self.numbers[index])]

    def column(self, pick: Callable[[V], W]) -> Iterator[W]:
        """Yield something of each user's value, in order."""
        return map(list(map(pick, self.choices)).__getitem__, self.numbers.tolist())

    def __iter__(self) -> Iterator[str]:
        return iter(self.users)

    def __len__(self) -> int:
        return len(self.users)


@dataclass(frozen=True, eq=False)
class Shard:
    """The users that one node serves, with what that node said. Another node may take it over."""

    name: str
    info: NodeInfo
    setup: SetupResponse
    held: list[str]
    """All the users that the node holds, as the run knows them."""
    assigned: Mask
    """Which of them it serves."""
    stats: UserStats
    """The sizes and digests of those that it serves."""
    view: View | None = None
    first_round: int = 1


def union(holdings: Sequence[list[str]]) -> tuple[list[str], list[Indices]]:
    """Return all users, sorted, and the indices of each holder's among them."""
    if all(users is holdings[0] for users in holdings):
        return holdings[0], [np.arange(len(holdings[0]))] * len(holdings)
    everyone = sorted(dict.fromkeys(user for users in holdings for user in users))
    indices = dict(zip(everyone, range(len(everyone)), strict=True))
    return everyone, [np.fromiter(map(indices.__getitem__, users), np.intp) for users in holdings]


def merged(shards: Sequence[Shard]) -> tuple[ByUser[Shard], UserStats]:
    """Return the shard and the statistics of each user who is served. Users have digests only if
    every node sent them."""
    users, held = union([shard.held for shard in shards])
    served = np.concatenate([at[shard.assigned] for at, shard in zip(held, shards, strict=True)])
    order = np.argsort(served, kind="stable")
    owners = np.repeat(np.arange(len(shards)), [len(shard.stats.sizes) for shard in shards])
    is_served = np.zeros(len(users), bool)
    is_served[served] = True
    shard_of = ByUser(among(users, is_served), shards, owners[order])
    if len(shards) == 1:
        return shard_of, shards[0].stats
    return shard_of, UserStats._make(
        np.concatenate([part[:, : min(each.shape[1] for each in parts)] for part in parts])[order]
        for parts in zip(*(shard.stats for shard in shards), strict=True)
    )


@dataclass(frozen=True, eq=False)
class Population:
    """A run's users, their data's schema, and the model that they train."""

    shard_of: ByUser[Shard]
    stats: UserStats
    """The users' sizes and digests, in the order of `users`."""
    labels: list[LabelStats]
    """The training labels of each node, or of all together."""
    schema: Schema
    model_name: str
    model: GlobalModel
    spec: ModelSpec
    class_weights: list[float] | None
    widths: list[float]
    """The widths of the run's sub-models, if it has any."""

    @property
    def users(self) -> list[str]:
        """All users, sorted."""
        return self.shard_of.users

    @property
    def shards(self) -> Sequence[Shard]:
        """A shard for each node with which the run started, and for each that has joined it."""
        return self.shard_of.choices

    @property
    def is_remote(self) -> bool:
        """Whether any node's data is hidden from the server, as at a real site."""
        return not all(shard.info.sends_digests for shard in self.shards)

    def with_shards(self, shards: Sequence[Shard]) -> "Population":
        """Return the population of those shards. The labels stay those of the first round."""
        if list(shards) == list(self.shards):
            return self
        shard_of, stats = merged(shards)
        return replace(self, shard_of=shard_of, stats=stats)

    def in_round(self, number: int) -> "Population":
        """Return the population without the shards that join after that round."""
        return self.with_shards([s for s in self.shards if s.first_round <= max(1, number)])

    @property
    def held_out(self) -> NDArray[np.int64]:
        """Each user's number of validation samples."""
        return np.asarray(self.stats.held_out[:, 0])

    @cached_property
    def trains(self) -> Mask:
        """Which users have samples to train on."""
        return np.asarray(self.stats.sizes[:, 0] > self.held_out)

    @cached_property
    def trainable(self) -> list[str]:
        """The users who have samples to train on."""
        return among(self.users, self.trains)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Their numbers of such samples."""
        sizes = (self.stats.sizes[:, 0] - self.held_out)[self.trains]
        return dict(zip(self.trainable, sizes.tolist(), strict=True))

    @cached_property
    def view(self) -> ModelView:
        """The weights that all users share."""
        return shared_view(self.model.trainable, self.spec.personal)

    @cached_property
    def model_bytes(self) -> int:
        """The size of what a user downloads."""
        return size_in_bytes(layout(self.view.extract(self.model.initial_weights())))

    @cached_property
    def holder_of_all(self) -> tuple[Shard, bytes] | None:
        """A shard whose node holds every user, if any, and a bit for each of those that trains."""
        for shard in self.shards:
            if len(shard.held) >= len(self.users) and set(shard.held).issuperset(self.users):
                return shard, as_bits(np.fromiter(map(self.sizes.__contains__, shard.held), bool))
        return None

    @cached_property
    def lanes(self) -> int:
        """The users in one call. It is the same on every node, since low bits may depend on it."""
        return min(shard.setup.lanes for shard in self.shards)

    @property
    def on_real_devices(self) -> bool:
        """Whether every node is a process of its own, whose times mean something."""
        return all(shard.info.is_device for shard in self.shards)

    @cached_property
    def keeps_state(self) -> bool:
        """Whether any node keeps its users' state on its own disk."""
        return any(shard.info.keeps_state for shard in self.shards)

    def sample_for_evaluation(self, count: int | None, seed: int) -> dict[Shard, list[str]]:
        """Return so many users with test data, or all users, sorted and under their shards."""
        chosen = np.full(len(self.users), not count)
        if count:
            order, tests = (
                stream(seed, "panel").permutation(len(chosen)),
                self.stats.sizes[:, 1] > 0,
            )
            # Where users are held out whole, the validation samples are other users'.
            validating = order[self.held_out[order] > 0][:count]
            chosen[order[tests[order]][:count]] = chosen[validating[~tests[validating]]] = True
        found: dict[Shard, list[str]] = {shard: [] for shard in self.shards}
        numbers = self.shard_of.numbers[chosen].tolist()
        for user, number in zip(among(self.users, chosen), numbers, strict=True):
            found[self.shards[number]].append(user)
        return found

    def fingerprint(self) -> str | None:
        """Return the digest of the users' data, or None if the nodes keep that to themselves."""
        digests = self.stats.digests
        return fingerprint(self.schema, self.users, digests) if digests.shape[1] else None

    def sizes_fingerprint(self) -> str:
        """Return the digest of what any node tells: the schema, and its users' ids and sizes."""
        return sizes_fingerprint(self.schema, self.users, self.stats.sizes)


def sizes_fingerprint(schema: Schema, users: list[str], sizes: NDArray[np.int64]) -> str:
    """Return a fingerprint in which each user's two sizes stand for its digest."""
    return fingerprint(schema, users, np.ascontiguousarray(sizes, "<i8").view(np.uint8))


def fingerprint(schema: Schema, users: list[str], digests: NDArray[np.uint8]) -> str:
    """Return a digest of the data's content, which is the same however users are spread over files.
    It is that of the JSON of [meaning, {user: digest}], made a piece at a time."""
    meaning: list[object] = [
        schema.shape,
        schema.classes,
        schema.vocabulary,
        schema.light_background,
    ]
    if schema.task != "classification":
        meaning.append(repr(schema.target_scaling))
    digest = hashlib.sha256(f"[{json.dumps(meaning)}, {{".encode())
    for start in range(0, len(users), USERS_AT_ONCE):
        part = slice(start, start + USERS_AT_ONCE)
        texts = digests[part].tobytes().hex(" ", DIGEST_BYTES).split()
        members = json.dumps(dict(zip(users[part], texts, strict=True)))[1:-1]
        digest.update(f"{', ' * bool(start)}{members}".encode())
    digest.update(b"}]")
    return digest.hexdigest()
