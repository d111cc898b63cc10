"""Samples that are numbers: feature vectors, pixels and labels. A ValueError gives a cause."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.data.schema import Kind, Schema, has_light_background
from data_prep import limits
from data_prep.options import PrepareOptions
from data_prep.source import Array, Coding

FEMNIST_CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)


class NeedsFloatPixels(Exception):
    """Pixels that uint8 cannot hold have turned up after some that it could."""


def class_numbers(labels: Any) -> NDArray[np.int32]:
    try:
        y = np.asarray(labels, np.float64)
    except (TypeError, ValueError):
        raise ValueError("y must hold one class number for each sample") from None
    if y.ndim == 0 or y.size != len(y):
        raise ValueError(f"y has shape {y.shape}; it must hold one class number for each sample")
    y = y.reshape(-1)
    if len(wrong := y[~((y >= 0) & (y < limits.CLASSES) & (y == np.rint(y)))]):
        label = "NaN or null" if np.isnan(wrong[0]) else f"{wrong[0]:g}"
        raise ValueError(f"the label {label} is not a whole number from 0 to {limits.CLASSES - 1}")
    return y.astype(np.int32)


def number_classes(
    labels: Array, keep_numbers: bool = True
) -> tuple[NDArray[np.int32], tuple[str, ...]]:
    """Class numbers stay as they are. Words, or labels such as -1 and 1, are numbered in order."""
    try:
        values = labels.astype(np.float64)
    except ValueError:
        values = labels.astype(str)
    else:
        whole = (np.abs(values) < 2**53).all() and (values == np.rint(values)).all()
        if keep_numbers and not (whole and (values < 0).any()):
            return class_numbers(values), ()
        distinct = len(np.unique(values)) == len(np.unique(labels))
        values = values.astype(np.int64) if whole and distinct else labels.astype(str)
    names, numbers = np.unique(values, return_inverse=True)
    if len(names) > limits.CLASSES:
        raise ValueError(f"there are {len(names)} different labels; the limit is {limits.CLASSES}")
    return class_numbers(numbers.reshape(labels.shape)), tuple(map(str, names))


def check_lengths(x: Sequence[Any] | Array, y: Sequence[Any] | Array) -> None:
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} samples and y has {len(y)} labels")


def _finite(x: Array) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not (finite := np.isfinite(x)).all():
        raise ValueError(f"sample {np.argwhere(~finite)[0, 0]} has a NaN or infinite value")
    return x


class Vectors(Coding):
    kind: Kind = "vector"
    takes = frozenset({"shape"})

    def __init__(self, shape: tuple[int, ...], class_names: tuple[str, ...] = ()) -> None:
        self.shape = shape
        self.class_names = class_names

    def encode(self, x: Array) -> Array:
        return _finite(self._shaped(x))

    def schema(self, classes: int) -> Schema:
        return Schema(
            kind=self.kind,
            shape=self.shape,
            classes=max(classes, len(self.class_names)),
            class_names=self.class_names,
            default_model="softmax",
        )

    def _shaped(self, x: Array) -> Array:
        found, expected = math.prod(x.shape[1:]), math.prod(self.shape)
        if len(x) and found != expected:
            raise ValueError(f"a sample has {found} values where {expected} are expected")
        return x.reshape(len(x), *self.shape)


class Pixels(Vectors):
    """Held as uint8 wherever that loses nothing."""

    kind = "image"
    takes = frozenset({"shape", "pixels"})

    def __init__(
        self, first: Array, shape: tuple[int, ...], options: PrepareOptions, white: int = 0
    ) -> None:
        """`first` is the start of the data. It settles the background, and `white` if not given."""
        super().__init__(shape[:2] if shape[2:] == (1,) else shape)
        first = self._shaped(first)
        whole = first.dtype.kind in "iu" or bool((first == np.rint(first)).all())
        in_bytes = whole and first.min() >= 0 and 1 < first.max() <= 255
        self._white = white or (255 if in_bytes else 1)
        self._compact = options.pixels == "uint8" and self._as_bytes(first) is not None
        self.light = has_light_background(first[:1000] / self._white)

    def encode(self, x: Array) -> Array:
        x = self._shaped(x)
        if not self._compact:
            return _finite(x) / np.float32(self._white)
        if (compact := self._as_bytes(x)) is None:
            raise NeedsFloatPixels
        return compact

    def schema(self, classes: int) -> Schema:
        image = {"default_model": "cnn", "light_background": self.light}
        # A small part of FEMNIST may lack the last letters, and is still a task of 62 classes.
        named = self.class_names if classes <= len(self.class_names) else ()
        return super().schema(classes).model_copy(update=image | {"class_names": named})

    def _as_bytes(self, x: Array) -> Array | None:
        if x.dtype == np.uint8 and self._white == 255:
            return x
        x = _finite(x)
        scale = np.float32(255 / self._white)
        with np.errstate(all="ignore"):
            compact = np.rint(x * scale).astype(np.uint8)
        return compact if np.array_equal(compact / scale, x) else None


def numeric_coding(first: Array, options: PrepareOptions) -> Vectors:
    """Rows are vectors, and grids with no, 1 or 3 channels are images, unless --shape is given."""
    shape = options.shape or first.shape[1:] or (1,)
    if 0 in first.shape:
        raise ValueError("it holds no values")
    if len(shape) == 1:
        return Vectors(shape)
    if shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"a sample has shape {shape}; images must be height x width, with 1 or 3 channels last"
        )
    return Pixels(first, shape, options)
