"""The weights that training never changes. Rounds and checkpoints hold only the others."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from common.model.weights import Weights, sha256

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
