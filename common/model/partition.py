"""Which of a model's weights all users share, and which each has of its own."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.model.weights import Trainable, Vector, Weights, join, pack, sha256, unpack
from fedpace.common.protocol.messages import Personal

# Among a user's belongings, the bytes of its own weights.
PERSONAL_WEIGHTS = "personal"


class Layer(NamedTuple):
    name: str
    positions: list[int]
    """Of its weights, among those that are not frozen."""
    is_leaf: bool = True
    """Otherwise its weights are all those of the layers within it."""
    is_batchnorm: bool = False


class WeightPartition:
    def __init__(self, whole: Trainable, personal: Personal | None) -> None:
        self._whole, self._own = whole, personal.positions if personal else []
        # Under Ditto a user has a whole model of its own, beside the shared one.
        self._apart = self._own if personal and personal.pull is None else []
        self._shared = sorted(set(range(whole.count)) - set(self._apart))
        self.trainable = whole.among(self._shared) if self._apart else whole
        """Of the shared weights."""

    def shared(self, weights: Weights) -> Weights:
        return [weights[position] for position in self._shared] if self._apart else weights

    def with_shared(self, weights: Weights, shared: Weights) -> Weights:
        return _replaced(weights, self._shared, shared) if self._apart else shared

    def own(self, weights: Weights) -> NDArray[np.uint8]:
        return pack([weights[position] for position in self._own])

    def with_own(self, weights: Weights, own: NDArray[Any] | None) -> Weights:
        """A user who has never trained has the global model."""
        if own is None:
            return weights
        return _replaced(weights, self._own, unpack(own, [weights[p] for p in self._own]))

    def widened(self, correction: Vector | None) -> Vector | None:
        """From the shared trainable weights to all, with zeros for the rest."""
        if correction is None or not self._apart:
            return correction
        terms, zeros = iter(self.trainable.split(correction)), np.zeros(self._whole.size)
        pairs = zip(self._whole.positions, self._whole.split(zeros), strict=True)
        return join([zero if position in self._apart else next(terms) for position, zero in pairs])


def _replaced(weights: Weights, positions: list[int], arrays: Weights) -> Weights:
    new = dict(zip(positions, arrays, strict=True))
    return [new.get(position, array) for position, array in enumerate(weights)]


# Up to this many frozen bytes are hashed again in every round.
REHASHED_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Frozen:
    by_position: dict[int, NDArray[Any]] = field(default_factory=dict)
    """Among all of the model's weights, in order."""

    @classmethod
    def among(cls, weights: Weights, positions: Collection[int]) -> Self:
        return cls({position: weights[position] for position in sorted(positions)})

    @cached_property
    def arrays(self) -> Weights:
        return list(self.by_position.values())

    @cached_property
    def sha256(self) -> str | None:
        return sha256(self.arrays) if self.arrays else None

    def live(self, weights: Weights) -> Weights:
        return [array for position, array in enumerate(weights) if position not in self.by_position]

    def whole(self, live: Weights) -> Weights:
        return _interleaved(self.by_position, live)

    def model_digest(self, live: Weights) -> str:
        """That of the whole model, in a time that follows the live weights alone. Where much is
        frozen behind a live array, each such array has to count by its own digest."""
        leading, digest, stand_ins = self._prepared
        digest = digest.copy()
        for array in _interleaved(stand_ins, live)[leading:]:
            digest.update(np.ascontiguousarray(array).data)
        return str(digest.hexdigest())

    @cached_property
    def _prepared(self) -> tuple[int, Any, dict[int, NDArray[Any]]]:
        leading = next(position for position in count() if position not in self.by_position)
        digest, stand_ins = hashlib.sha256(), dict(self.by_position)
        for array in self.arrays[:leading]:
            digest.update(np.ascontiguousarray(array).data)
        if sum(array.nbytes for array in self.arrays[leading:]) > REHASHED_BYTES:
            for position in list(stand_ins)[leading:]:
                own = bytes.fromhex(sha256([stand_ins[position]]))
                stand_ins[position] = np.frombuffer(own, np.uint8)
        return leading, digest, stand_ins


def _interleaved(placed: dict[int, NDArray[Any]], others: Weights) -> Weights:
    rest = iter(others)
    return [placed[i] if i in placed else next(rest) for i in range(len(placed) + len(others))]
