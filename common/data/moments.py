"""Means and standard deviations of features, and the filling and scaling that follow from them."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.schema import Column, Kind, Scaling, Schema

Array = NDArray[Any]
# So that a binary feature that is rare here cannot swamp the others at a site where it is common.
MIN_BINARY_STD = 0.1
# Weights multiply the learning rate, so a mean beyond this factor of 1 would spoil training.
WEIGHT_FACTOR = 4
# Sums count in multiples of this, of which every float32 is one.
_UNIT = Fraction(1, 2**149)


class Moments:
    """A running mean and standard deviation of each channel (Chan et al.), which skips NaN."""

    def __init__(self, channels: int = 1) -> None:
        self.rows = 0
        self.count: Array = np.zeros(channels, np.int64)
        self.mean = self._squares = np.zeros(channels)
        self.is_binary = np.ones(channels, bool)

    @classmethod
    def of_sums(cls, rows: int, sums: Sequence[int]) -> Self:
        """Return the moments of several parts, given the total of their `sums`."""
        moments, (counts, others, totals, squares) = cls(), np.array(sums, object).reshape(4, -1)
        known = np.maximum(counts, 1) * Fraction(1)
        moments.rows, moments.count = rows, counts.astype(np.int64)
        moments.mean, moments.is_binary = (totals / known * _UNIT).astype(float), others == 0
        spread = squares * _UNIT - (totals * _UNIT) ** 2 / known
        moments._squares = spread.astype(float).clip(0)
        return moments

    def sums(self, least: int = 0) -> list[int]:
        """Return integers that add up exactly over parts of the data. A channel with fewer than
        `least` values adds nothing."""
        found = []
        for count, is_binary, mean, squares in zip(
            self.count.tolist(), self.is_binary, self.mean, self._squares, strict=True
        ):
            total, square = count * Fraction(mean), Fraction(squares) + count * Fraction(mean) ** 2
            sums = count, int(not is_binary), round(total / _UNIT), round(square / _UNIT)
            found.append(sums if count >= least else (0, 0, 0, 0))
        return [number for column in zip(*found, strict=True) for number in column]

    def add(self, values: Array) -> None:
        """Add an array of rows by channels."""
        known = ~np.isnan(values)
        count = known.sum(axis=0)
        mean = np.where(known, values, 0).sum(axis=0, dtype=np.float64) / np.maximum(count, 1)
        squares = np.square(np.where(known, values - mean, 0)).sum(axis=0)
        share = count / np.maximum(self.count + count, 1)
        self._squares = self._squares + squares + np.square(mean - self.mean) * self.count * share
        self.mean = self.mean + (mean - self.mean) * share
        self.is_binary = self.is_binary & ((values == 0) | (values == 1) | ~known).all(axis=0)
        self.rows, self.count = self.rows + len(values), self.count + count

    @property
    def std(self) -> Array:
        """The standard deviation after filling missing values, or 0 if constant in float32."""
        std = np.sqrt(self._squares / max(1, self.rows))
        return np.where(std > 1e-7 * np.abs(self.mean), std, 0)

    @property
    def size(self) -> Array:
        """The root mean square."""
        return np.asarray(np.hypot(self.mean, self.std))

    def target_scaling(self, excluded: Array | bool = False) -> Scaling:
        """Return the standardisation of labels, whose missing values are never filled."""
        std = self.std * np.sqrt(self.rows / self.count.clip(1))
        return Scaling(
            mean=np.where(excluded, 0, self.mean).tolist(),
            std=np.where(excluded | (std == 0), 1, std).tolist(),
        )

    def scaling(self, excluded: Array | bool = False, bounds: bool = False) -> Scaling:
        """Return the standardisation of all channels but the `excluded` ones.

        `bounds` is for features. It guards against other sites having them in other proportions.
        """
        std, constant = self.std, self.std == 0
        if bounds:
            # Where most values are missing, filling them would hide the spread of the others.
            std = (
                std * np.where(2 * self.count < self.rows, self.rows / self.count.clip(1), 1) ** 0.5
            )
            std = np.where(self.is_binary, std.clip(MIN_BINARY_STD), std)
        return Scaling(
            mean=np.where(excluded, 0, self.mean).tolist(),
            std=np.where(excluded | constant, 1, std).tolist(),
            bounded=tuple(np.flatnonzero(constant & np.logical_not(excluded) & bounds).tolist()),
        )


def filled_and_scaled(x: Array, schema: Schema) -> Array:
    """Fill the missing values and scale the samples as the schema says."""
    if schema.fill:
        x = np.where(np.isnan(x), np.array(schema.fill, np.float32), x)
    return schema.scaling.apply(x) if schema.scaling else x


def unscaled_features(kind: Kind, columns: Sequence[Column], id_ranges: Sequence[int]) -> Array:
    """Return a mask of the features that are never scaled: one-hot ones, the values of images and
    the like, and those of `unfilled_features`."""
    kept = [bool(c.categories or c.shape[1:]) for c in columns for _ in range(c.width)]
    kept *= kind == "vector"
    return np.asarray(np.array(kept or [False]) | unfilled_features(columns, id_ranges))


def unfilled_features(columns: Sequence[Column], id_ranges: Sequence[int]) -> Array:
    """Return a mask of the features whose mean means nothing: ids, and the hashes of texts."""
    hashes = [column.is_text for column in columns for _ in range(column.width)]
    return np.asarray(np.array(hashes * any(hashes) or [False]) | (np.array(id_ranges or [0]) > 0))
