"""Sub-models: which of a model's channels can be left out, and the weights that belong to the rest.

A channel is a unit of a dense or recurrent layer, a filter, or a column of an embedding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.model.weights import Trainable, Weights

Dimension = tuple[int, ...]
"""The numbers of the axes that lie end to end along one dimension of an array. After `Flatten` or
in an LSTM's gates one axis repeats, and after `Concatenate` several follow each other."""
Channels = Sequence[Sequence[int] | NDArray[np.int64]]
"""For each axis, the units that a sub-model keeps, in ascending order."""

# The share of a step's time that does not shrink with the model.
FIXED_COST = 0.1
# A width has six digits, and 0.666667 of 6 channels must be 4.
ROUNDING = 1e-5


class Axis(NamedTuple):
    """Channels that are kept or left out together wherever they appear."""

    layer: str
    size: int
    is_cut: bool = True
    blocks: int = 1
    """Each of so many equal parts keeps the same units, as a normalisation's groups may need."""
    unit: int = 1
    """So many neighbouring channels make one unit, for the same reason."""

    @property
    def units(self) -> int:
        """The number of units from which a sub-model chooses."""
        return self.size // (self.blocks * self.unit)

    def kept_units(self, width: float) -> int:
        """Return how many of them it keeps."""
        return math.ceil(width * self.units * (1 - ROUNDING)) if self.is_cut else self.units

    def kept(self, width: float) -> int:
        """Return how many channels it keeps."""
        return self.kept_units(width) * self.blocks * self.unit

    def indices(self, units: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the channels of those units."""
        return np.arange(self.size).reshape(self.blocks, -1, self.unit)[:, units].ravel()


class ArrayAxes(NamedTuple):
    """How one of the model's arrays is cut."""

    shape: tuple[int, ...]
    dimensions: dict[int, Dimension]
    """The dimensions that shrink, by their numbers."""
    uses: int
    """How often a sample uses each value, such as once for each position of a convolution."""
    momentum: float | None = None
    """The share of a moving statistic that one training step leaves as it was."""


@dataclass(frozen=True, eq=False)
class Structure:
    """A model's axes, and how its arrays depend on them. Frozen weights are never cut."""

    axes: list[Axis]
    arrays: list[ArrayAxes]
    trainable: Trainable
    frozen_work: int = 0
    """The multiplications by frozen weights for one sample."""
    whole_layers: tuple[str, ...] = ()
    """The layers that cannot be cut, and that keep a hidden layer from being cut."""

    def emptied(self, width: float) -> Axis | None:
        """Return the smallest axis, if less than one unit of it is left at that width."""
        too_small = (a for a in self.axes if a.is_cut and width * a.units < 1 - ROUNDING)
        return min(too_small, key=lambda axis: axis.units, default=None)

    def shapes(self, width: float) -> list[tuple[int, ...]]:
        """Return the shapes of a sub-model's arrays."""
        kept = [axis.kept(width) for axis in self.axes]
        return [
            tuple(
                sum(kept[axis] for axis in array.dimensions[d]) if d in array.dimensions else size
                for d, size in enumerate(array.shape)
            )
            for array in self.arrays
        ]

    def size(self, width: float) -> int:
        """Return the number of a sub-model's weights that are not frozen."""
        return sum(map(math.prod, self.shapes(width)))

    def cost(self, width: float) -> float:
        """Return the time of a sub-model's step as a share of the full model's: a fixed part, and
        the rest in proportion to the multiplications by weights."""
        share = self._work(width) / self._work(1)
        return 1.0 if share == 1 else FIXED_COST + (1 - FIXED_COST) * share

    def leading(self, width: float) -> "Slice":
        """Return the sub-model that keeps the first channels of each axis."""
        return Slice(self, [np.arange(axis.kept_units(width)) for axis in self.axes])

    def _work(self, width: float) -> int:
        pairs = zip(self.shapes(width), self.arrays, strict=True)
        return self.frozen_work + sum(math.prod(shape) * array.uses for shape, array in pairs)


@dataclass(frozen=True, eq=False)
class Slice:
    """The weights of one sub-model within the full model."""

    structure: Structure
    channels: Channels

    @cached_property
    def indexers(self) -> list[Any]:
        """For each of the full model's arrays, the index that gives the sub-model's array."""
        axes = self.structure.axes
        kept = [
            axis.indices(units) if axis.is_cut else np.arange(axis.size)
            for axis, units in zip(axes, self.channels, strict=True)
        ]

        def along(dimension: Dimension) -> NDArray[np.int64]:
            parts, start = [], 0
            for axis, run in groupby(dimension):
                starts = start + axes[axis].size * np.arange(len(list(run)))
                parts.append((starts[:, None] + kept[axis]).ravel())
                start = starts[-1] + axes[axis].size
            return np.concatenate(parts)

        return [
            _indexer(array.shape, {d: along(each) for d, each in array.dimensions.items()})
            for array in self.structure.arrays
        ]

    def extract(self, weights: Weights) -> Weights:
        """Return the sub-model's arrays, given the full model's."""
        pairs = zip(weights, self.indexers, strict=True)
        return [np.asarray(array[index], order="C") for array, index in pairs]

    def put(self, weights: Weights, arrays: Weights) -> None:
        """Write the sub-model's arrays into the full model's."""
        for whole, index, array in zip(weights, self.indexers, arrays, strict=True):
            whole[index] = array

    def extract_vector(self, vector: NDArray[Any]) -> NDArray[Any]:
        """Return the sub-model's part of a vector of all trainable weights."""
        trainable = self.structure.trainable
        pairs = zip(trainable.split(vector), trainable.positions, strict=True)
        return np.concatenate([array[self.indexers[at]].ravel() for array, at in pairs])


def _indexer(shape: tuple[int, ...], kept: dict[int, NDArray[np.int64]]) -> Any:
    """Return an index that uses plain slices where it can, since they are far quicker."""
    scattered = [d for d, indices in kept.items() if indices[-1] - indices[0] >= len(indices)]
    if len(scattered) > 1:
        return np.ix_(*(kept.get(d, np.arange(size)) for d, size in enumerate(shape)))
    index: list[Any] = [slice(None)] * len(shape)
    for d, indices in kept.items():
        index[d] = indices if d in scattered else slice(indices[0], indices[-1] + 1)
    return (*index, ...)
