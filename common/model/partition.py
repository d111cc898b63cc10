"""How a model's weights divide into shared, personal and frozen ones."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.model.weights import Trainable, Weights, all_finite, sha256, unpack
from fedpace.common.protocol.messages import ClientState, Personal

# The name of a user's personal weights in its client state, where they are packed as bytes.
PERSONAL_WEIGHTS = "personal"


class Layer(NamedTuple):
    """A layer of the model and the weights that it owns."""

    name: str
    positions: list[int]
    """The positions of its weights among those that are not frozen."""
    is_leaf: bool = True
    """False if its weights are all those of the layers within it."""
    is_batchnorm: bool = False


class ModelView:
    """The part of the model that the server sends and aggregates. This base is the whole model."""

    def __init__(self, trainable: Trainable) -> None:
        self.trainable = trainable
        """The trainable weights within the view."""

    def extract(self, weights: Weights) -> Weights:
        """Return the view's arrays of a model."""
        return weights

    def embed(self, weights: Weights, arrays: Weights) -> Weights:
        """Return the model with the view's arrays replaced."""
        return arrays


class LayerView(ModelView):
    """A view of only some of the model's arrays."""

    def __init__(self, trainable: Trainable, positions: list[int]) -> None:
        super().__init__(trainable.among(positions))
        self._positions = positions

    @override
    def extract(self, weights: Weights) -> Weights:
        return [weights[position] for position in self._positions]

    @override
    def embed(self, weights: Weights, arrays: Weights) -> Weights:
        new = dict(zip(self._positions, arrays, strict=True))
        return [new.get(position, array) for position, array in enumerate(weights)]


def shared_view(trainable: Trainable, personal: Personal | None) -> ModelView:
    """Return the view of the weights that all users share."""
    # Under Ditto a user has a second, whole model, so all of the first is shared.
    if not personal or personal.pull is not None:
        return ModelView(trainable)
    return LayerView(trainable, sorted(set(range(trainable.count)) - set(personal.positions)))


def personal_model(
    weights: Weights, personal: Personal | None, packed: NDArray[Any] | None
) -> Weights:
    """Return the global model with a user's personal weights, if it has any yet."""
    if personal is None or packed is None:
        return weights
    arrays = unpack(packed, [weights[position] for position in personal.positions])
    new = dict(zip(personal.positions, arrays, strict=True))
    return [new.get(position, array) for position, array in enumerate(weights)]


# Up to this many frozen bytes are hashed again in every round.
REHASHED_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Frozen:
    """The weights that training never changes. Rounds and checkpoints hold only the others."""

    by_position: dict[int, NDArray[Any]] = field(default_factory=dict)
    """The arrays, by their positions among all of the model's weights."""

    @classmethod
    def among(cls, weights: Weights, positions: Collection[int]) -> Self:
        """Return the frozen weights at those positions of a full model."""
        return cls({position: weights[position] for position in sorted(positions)})

    @cached_property
    def arrays(self) -> Weights:
        """The frozen arrays, in order."""
        return list(self.by_position.values())

    @cached_property
    def sha256(self) -> str | None:
        """The digest of the frozen arrays, or None if there are none."""
        return sha256(self.arrays) if self.arrays else None

    def non_frozen(self, weights: Weights) -> Weights:
        """Return a full model's weights without the frozen ones."""
        return [array for position, array in enumerate(weights) if position not in self.by_position]

    def full(self, others: Weights) -> Weights:
        """Return the full model, given the weights that are not frozen."""
        return _interleaved(self.by_position, others)

    def model_digest(self, others: Weights) -> str:
        """Return a digest of the full model, in a time that depends only on the weights that are
        not frozen. If more than REHASHED_BYTES are frozen after the first of those, each such array
        counts by its own digest."""
        leading, digest, stand_ins = self._prepared
        digest = digest.copy()
        for array in _interleaved(stand_ins, others)[leading:]:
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


def is_finite_state(state: ClientState, personal: Personal | None, model: Weights) -> bool:
    """Return whether a user's state has no NaN or infinite value."""
    arrays = [array for name, array in state.items() if name != PERSONAL_WEIGHTS]
    if personal:
        arrays += unpack(state[PERSONAL_WEIGHTS], [model[index] for index in personal.positions])
    return all_finite(arrays)
