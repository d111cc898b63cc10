"""A model's axes while its graph is read, during which layers tie them together or pin them."""

import math
from collections.abc import Iterable

from fedpace.common.model.submodel import Axis, Dimension


class Axes:
    """Axes by number. Those that are tied count as one, under the number of any of them."""

    def __init__(self) -> None:
        self._axes: list[Axis] = []
        self._parents: list[int] = []
        self.mismatches = 0
        """How often `tie` has had to keep channels whole that could have been cut."""

    def new(self, layer: str, size: int | None, is_cut: bool = True) -> Dimension:
        """Return a dimension with one new axis."""
        self._axes.append(Axis(layer, size or 0, is_cut and (size or 0) > 1))
        self._parents.append(len(self._parents))
        return (self._parents[-1],)

    def __getitem__(self, number: int) -> Axis:
        return self._axes[self.root(number)]

    def root(self, number: int) -> int:
        """Return the one number that stands for an axis and all that are tied to it."""
        while self._parents[number] != number:
            number = self._parents[number]
        return number

    def size(self, dimension: Dimension, width: float = 1) -> int:
        """Return the channels along a dimension."""
        return sum(self[number].kept(width) for number in dimension)

    def is_cut(self, dimension: Dimension) -> bool:
        """Return whether a dimension shrinks."""
        return any(self[number].is_cut for number in set(dimension))

    def pin(self, dimension: Dimension) -> None:
        """Keep a dimension whole."""
        for number in set(dimension):
            self._axes[self.root(number)] = self[number]._replace(is_cut=False)

    def tie(self, dimensions: Iterable[Dimension]) -> Dimension:
        """Make dimensions keep the same channels, and return one of them. Those that are made up
        differently stay whole."""
        first, *others = dimensions
        for other in others:
            if [self[number].size for number in first] != [self[number].size for number in other]:
                self.mismatches += self.is_cut(first + other)
                self.pin(first + other)
                continue
            for ours, theirs in dict.fromkeys(zip(first, other, strict=True)):
                axis = self[theirs]
                self._parents[self.root(theirs)] = self.root(ours)
                self.group(ours, axis.blocks, axis.unit)
                if not axis.is_cut:
                    self.pin((ours,))
        return first

    def group(self, number: int, blocks: int = 1, unit: int = 1) -> None:
        """Require an axis to be cut alike in so many blocks, or in units of so many channels."""
        axis = self[number]
        blocks, unit = math.lcm(axis.blocks, blocks), math.lcm(axis.unit, unit)
        if axis.size % (blocks * unit) or axis.size == blocks * unit:
            self.pin((number,))
        else:
            self._axes[self.root(number)] = axis._replace(blocks=blocks, unit=unit)
