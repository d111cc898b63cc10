"""A model's weights: a list of arrays in the order of Keras's `model.weights`."""

import hashlib
import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Weights = list[NDArray[Any]]
Vector = NDArray[np.floating[Any]]
Layout = list[tuple[tuple[int, ...], str]]


def sha256(weights: Weights) -> str:
    """Return the digest of the arrays' bytes."""
    digest = hashlib.sha256()
    for array in weights:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def layout(weights: Weights) -> Layout:
    """Return each array's shape and type."""
    return [(array.shape, array.dtype.str) for array in weights]


def all_finite(weights: Weights) -> bool:
    """Return whether no value is NaN or infinite."""
    return all(np.isfinite(array).all() for array in weights)


def size_in_bytes(arrays: Layout) -> int:
    """Return the bytes that arrays of that layout take."""
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)


def join(arrays: Weights) -> Vector:
    """Return the arrays as one float32 vector."""
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float32)


def pack(arrays: Weights) -> NDArray[np.uint8]:
    """Return the arrays' bytes, end to end."""
    return np.concatenate([np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in arrays])


def unpack(packed: NDArray[Any], like: Weights) -> Weights:
    """Return the arrays that `pack` was given, which had the layout of `like`."""
    parts = np.split(packed, np.cumsum([array.nbytes for array in like])[:-1])
    return [
        np.require(part.view(array.dtype).reshape(array.shape), requirements="A")
        for part, array in zip(parts, like, strict=True)
    ]


class Trainable:
    """The weights that gradients move, as one vector, apart from statistics and frozen layers."""

    def __init__(self, shapes: dict[int, tuple[int, ...]], count: int) -> None:
        """Take their shapes, by their positions among the model's `count` arrays."""
        self.positions, self._shapes = list(shapes), list(shapes.values())
        self.other_positions = sorted(set(range(count)) - shapes.keys())
        self._ends = np.cumsum([math.prod(shape) for shape in self._shapes])
        self.size = sum(map(math.prod, self._shapes))

    def among(self, kept: list[int]) -> "Trainable":
        """Return the same for a list that holds only the arrays at those positions."""
        shapes = dict(zip(self.positions, self._shapes, strict=True))
        return Trainable(
            {new: shapes[old] for new, old in enumerate(kept) if old in shapes}, len(kept)
        )

    @property
    def count(self) -> int:
        """The number of the model's arrays, trainable or not."""
        return len(self.positions) + len(self.other_positions)

    def vector(self, weights: Weights) -> Vector:
        """Return the trainable arrays as one vector."""
        return join([weights[index] for index in self.positions])

    def others(self, weights: Weights) -> Weights:
        """Return the arrays that are not trainable."""
        return [weights[index] for index in self.other_positions]

    def split(self, vector: Vector) -> Weights:
        """Return views of a vector, one for each trainable variable."""
        parts = np.split(vector, self._ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def merge(self, vector: Vector, others: Weights) -> Weights:
        """Return all the arrays in order, from the results of `vector` and `others`."""
        arrays = zip(
            self.positions + self.other_positions, self.split(vector) + others, strict=True
        )
        return [array for _, array in sorted(arrays, key=lambda pair: pair[0])]


class Stack(Protocol):
    """The weights that one call trained, with a user in each lane, still on the device."""

    finite: NDArray[np.bool_]

    def fetch(self, lane: int) -> Weights:
        """Return one lane's weights as NumPy arrays."""

    def add_to(self, sums: list[Any], weights: dict[int, int]) -> list[Any]:
        """Add those lanes to the sums, times their weights, in order and in float64, as the server
        would. The sums may be empty, and stay on the device."""


class DeviceUpdate(NamedTuple):
    """One user's weights, left on the device that trained them in the server's own process."""

    stack: Stack
    lane: int

    def fetch(self) -> Weights:
        """Return the weights as NumPy arrays."""
        return self.stack.fetch(self.lane)
