"""Samples that are numbers: vectors, sequences and pixels. A ValueError gives a cause."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.console import note
from fedpace.common.data.schema import Kind, Schema, has_light_background
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions, StartAgain
from fedpace.data_prep.source import Array, Coding

FEMNIST_CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
# Fractions up to here are more likely standardised pixels than dark ones out of 255.
SMALL_VALUES = 16
# A longer last axis is one of space or time.
MOST_CHANNELS = 16


def check_lengths(x: Sequence[Any] | Array, y: Sequence[Any] | Array) -> None:
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} samples and y has {len(y)} labels")


def white_for(highest: float) -> float:
    """That of the smallest usual bit depth that holds the value."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if highest < 2**bits), highest)


def _finite(x: Array, gaps_allowed: bool = False) -> NDArray[np.float32]:
    limits.check_table("The data, at 4 bytes a value,", 4 * x.size)
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if (wrong := np.isinf(x) if gaps_allowed else ~np.isfinite(x)).any():
        raise ValueError(f"sample {np.argwhere(wrong)[0, 0]} has a NaN or infinite value")
    return x


class Vectors(Coding):
    kind: Kind = "vector"
    takes = frozenset({"shape", "kind", "scale"})
    gaps_allowed = False

    def __init__(self, shape: tuple[int, ...], class_names: tuple[str, ...] = ()) -> None:
        self.shape = shape
        self.class_names = class_names

    def encode(self, x: Array) -> Array:
        return _finite(self._shaped(x), self.gaps_allowed)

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
            hint = ". One sample needs a first axis too, as in x[None]" * (x.size == expected)
            raise ValueError(f"a sample has {found} values where {expected} are expected{hint}")
        return x.reshape(len(x), *self.shape)


class Sequences(Vectors):
    """Steps by channels, with the values as they are."""

    kind = "sequence"


class Arrays(Vectors):
    """Samples of any other shape, such as volumes, with the values as they are."""

    kind = "array"


class Pixels(Vectors):
    """Held as uint8 wherever that loses nothing."""

    kind = "image"
    takes = Vectors.takes | {"pixels"}

    def __init__(
        self, first: Array, layout: tuple[int, ...], options: PrepareOptions, white: float = 0
    ) -> None:
        """`first` is the start of the data. It settles the background, and `white` if not given."""
        self._layout = layout if _has_channels_first(layout) else None
        shape = (*layout[1:], layout[0]) if self._layout else layout
        super().__init__(shape[:2] if shape[2:] == (1,) else shape)
        first, like = self._shaped(first), options.like_schema
        self._white = white or (like and like.pixel_range and like.pixel_range[1]) or _white(first)
        self._is_usual_range = not (like and like.pixel_range) and _in_range(first, self._white)
        # Values that are kept as they are must be so in a later source too, whatever it spans.
        self._is_told = self._white > 255 or first.min() < 0 or not _in_range(first, self._white)
        self._flat_channels_first = bool(self._layout) and options.shape is not None
        self._compact = not options.float_pixels and self._as_bytes(first) is not None
        self.light = has_light_background(first[:1000] / self._white)
        if self._white > 255 and not like:
            note(f"The pixels reach {first.max():g}, so {self._white:g} is taken as white.")

    def encode(self, x: Array) -> Array:
        x = self._shaped(x)
        if self._compact and (compact := self._as_bytes(x)) is not None:
            return compact
        if self._is_usual_range and not _in_range(x, self._white):
            if self._white == 1 and x.max() > SMALL_VALUES:
                raise ValueError(
                    f"the first images go up to 1, and these to {x.max():g}. Save all on one scale"
                )
            self._is_usual_range = False
            note(f"The first images go up to {self._white:g}, and later ones to {x.max():g}.")
        if self._compact:
            reason = "Some pixels do not fit uint8 exactly. Starting again, to store float32."
            raise StartAgain({"pixels": "float32"}, reason)
        return _finite(x) / np.float32(self._white)

    def schema(self, classes: int) -> Schema:
        image: dict[str, Any] = {"default_model": "cnn", "light_background": self.light}
        image["pixel_range"] = (0, self._white) if self._is_told else None
        image["channels_first"] = self._flat_channels_first
        # A small part of FEMNIST may lack the last letters, and is still a task of 62 classes.
        named = self.class_names if classes <= len(self.class_names) else ()
        return super().schema(classes).model_copy(update=image | {"class_names": named})

    def _shaped(self, x: Array) -> Array:
        if self._layout and x.size == len(x) * math.prod(self._layout):
            x = np.ascontiguousarray(np.moveaxis(x.reshape(len(x), *self._layout), 1, -1))
        return super()._shaped(x)

    def _as_bytes(self, x: Array) -> Array | None:
        if x.dtype == np.uint8 and self._white == 255:
            return x
        x = _finite(x)
        scale = np.float32(255 / self._white)
        with np.errstate(all="ignore"):
            compact = np.rint(x * scale).astype(np.uint8)
        return compact if np.array_equal(compact / scale, x) else None


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)


def _white(x: Array) -> float:
    """1 leaves the values as they are."""
    whole = x.dtype.kind in "iu" or bool((x == np.rint(x)).all())
    counts = x.min() >= 0 and x.max() > (1 if whole else SMALL_VALUES)
    return white_for(float(x.max())) if counts else 1


def _in_range(x: Array, white: float) -> bool:
    return not len(x) or bool(x.max() <= white * 1.01)


def numeric_coding(first: Array, options: PrepareOptions) -> Vectors:
    """Rows are vectors and grids are images, unless --kind, --shape or --like says otherwise."""
    if 0 in first.shape:
        raise ValueError("it holds no values")
    like, own = options.like_schema, first.shape[1:] or (1,)
    shape = options.shape or (like.row_layout if like and len(own) == 1 else own)
    kind = like.kind if like else options.kind
    if kind == "vector" or (kind is None and len(shape) == 1):
        return Vectors((math.prod(shape),))
    if kind == "array":
        return Arrays(like.shape if like else shape)
    if kind == "sequence":
        if len(shape) > 2:
            raise ValueError(f"a sample has shape {shape}; a sequence is steps x channels")
        return Sequences((*shape, 1)[:2])
    if len(shape) == 1:
        raise ValueError(f"a sample is a row of {shape[0]} values; give its size with --shape")
    if shape[2:] not in ((), (1,), (3,)) and not _has_channels_first(shape):
        if kind == "image":
            raise ValueError(
                f"a sample has shape {shape}; an image is height x width, with 1 or 3 channels "
                "first or last. --kind array keeps any shape"
            )
        has_channels = len(shape) > 3 or shape[-1] < min(*shape[:-1], MOST_CHANNELS + 1)
        return Arrays(shape if has_channels or options.shape else (*shape, 1))
    is_long = len(shape) == 2 and max(shape) >= 3 * min(shape)
    if is_long and kind is None and first.dtype != np.uint8 and not options.shape:
        note(
            f"Samples of {shape[0]}x{shape[1]} are read as steps by channels. --kind image reads "
            "them as grey images."
        )
        return Sequences(shape)
    if len(shape) == 2 and kind is None and (is_long or first.min() < 0):
        note(
            f"Samples of {shape[0]}x{shape[1]} are read as grey images. --kind sequence reads them "
            "as steps by channels."
        )
    return Pixels(first, shape, options)
