"""Encoding numeric samples: vectors, sequences, pixels and token ids. Bad ones raise ValueError."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.console import note
from fedpace.common.data.schema import Kind, Schema, has_light_background
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions, RestartConversion
from fedpace.data_prep.source import Array, SampleEncoder

FEMNIST_CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
# Fractions up to here are more likely standardised pixels than dark ones out of 255.
MAX_STANDARDISED_VALUE = 16
# A longer last axis is taken to be space or time.
MOST_CHANNELS = 16

# Beyond this, float32 cannot tell one whole number from the next.
HIGHEST_ID = 2**24
FEWEST_TOKENS, LOWEST_TOKEN, EXAMINED_ROWS = 10, 4, 10_000


def check_lengths(x: Sequence[Any] | Array, y: Sequence[Any] | Array) -> None:
    """Check that there is one label for each sample."""
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} samples and y has {len(y)} labels")


def white_for(highest: float) -> float:
    """Return the white level of the smallest usual bit depth that holds the value."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if highest < 2**bits), highest)


def _finite(x: Array, allows_missing: bool = False) -> NDArray[np.float32]:
    limits.check_table("The data, at 4 bytes a value,", 4 * x.size)
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if (wrong := np.isinf(x) if allows_missing else ~np.isfinite(x)).any():
        raise ValueError(f"sample {np.argwhere(wrong)[0, 0]} has a NaN or infinite value")
    return x


class VectorEncoder(SampleEncoder):
    """An encoder of flat samples as float32."""

    kind: Kind = "vector"
    supported = frozenset({"shape", "kind", "scale"})
    allows_missing = False

    def __init__(self, shape: tuple[int, ...], class_names: tuple[str, ...] = ()) -> None:
        self.shape = shape
        self.class_names = class_names

    def encode(self, x: Array) -> Array:
        """Check the samples' shape and values, and return them as they are stored."""
        return _finite(self._shaped(x), self.allows_missing)

    @override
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


class SequenceEncoder(VectorEncoder):
    """An encoder of samples that are steps by channels, which keeps their values."""

    kind = "sequence"


class ArrayEncoder(VectorEncoder):
    """An encoder of samples of any other shape, such as volumes, which keeps their values."""

    kind = "array"


class PixelEncoder(VectorEncoder):
    """An encoder of images, which stores them as uint8 wherever that loses nothing."""

    kind = "image"
    supported = VectorEncoder.supported | {"pixels"}

    def __init__(
        self, first: Array, layout: tuple[int, ...], options: PrepareOptions, white: float = 0
    ) -> None:
        """Infer the background, and `white` unless it is given, from the `first` images."""
        self._layout = layout if _has_channels_first(layout) else None
        shape = (*layout[1:], layout[0]) if self._layout else layout
        super().__init__(shape[:2] if shape[2:] == (1,) else shape)
        first, like = self._shaped(first), options.like_schema
        self._white = white or (like and like.pixel_range and like.pixel_range[1]) or _white(first)
        self._is_usual_range = not (like and like.pixel_range) and _in_range(first, self._white)
        # An unusual range goes into the schema, so that --like scales another source the same way.
        self._stores_range = (
            self._white > 255 or first.min() < 0 or not _in_range(first, self._white)
        )
        self._flat_channels_first = bool(self._layout) and options.shape is not None
        self._compact = not options.float_pixels and self._as_bytes(first) is not None
        self.light = has_light_background(first[:1000] / self._white)
        if self._white > 255 and not like:
            note(f"The pixels reach {first.max():g}, so {self._white:g} is taken as white.")

    @override
    def encode(self, x: Array) -> Array:
        x = self._shaped(x)
        if self._compact and (compact := self._as_bytes(x)) is not None:
            return compact
        if self._is_usual_range and not _in_range(x, self._white):
            if self._white == 1 and x.max() > MAX_STANDARDISED_VALUE:
                raise ValueError(
                    f"the first images go up to 1, and these to {x.max():g}. Save all on one scale"
                )
            self._is_usual_range = False
            note(f"The first images go up to {self._white:g}, and later ones to {x.max():g}.")
        if self._compact:
            reason = "Some pixels do not fit uint8 exactly. Starting again, to store float32."
            raise RestartConversion({"pixels": "float32"}, reason)
        return _finite(x) / np.float32(self._white)

    @override
    def schema(self, classes: int) -> Schema:
        image: dict[str, Any] = {"default_model": "cnn", "light_background": self.light}
        image["pixel_range"] = (0, self._white) if self._stores_range else None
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
    """Return the white level of these pixels, where 1 leaves the values as they are."""
    whole = x.dtype.kind in "iu" or bool((x == np.rint(x)).all())
    counts = x.min() >= 0 and x.max() > (1 if whole else MAX_STANDARDISED_VALUE)
    return white_for(float(x.max())) if counts else 1


def _in_range(x: Array, white: float) -> bool:
    return not len(x) or bool(x.max() <= white * 1.01)


def numeric_encoder(first: Array, options: PrepareOptions) -> VectorEncoder:
    """Choose the encoder for a source from its `first` samples.

    Rows are vectors and grids are images, unless --kind, --shape or --like says otherwise.
    """
    if 0 in first.shape:
        raise ValueError("it holds no values")
    like, sample_shape = options.like_schema, first.shape[1:] or (1,)
    shape = options.shape or (like.row_layout if like and len(sample_shape) == 1 else sample_shape)
    kind = like.kind if like else options.kind
    if kind == "vector" or (kind is None and len(shape) == 1):
        return VectorEncoder((math.prod(shape),))
    if kind == "array":
        return ArrayEncoder(like.shape if like else shape)
    if kind == "sequence":
        if len(shape) > 2:
            raise ValueError(f"a sample has shape {shape}; a sequence is steps x channels")
        return SequenceEncoder((*shape, 1)[:2])
    if len(shape) == 1:
        raise ValueError(f"a sample is a row of {shape[0]} values; give its size with --shape")
    if shape[2:] not in ((), (1,), (3,)) and not _has_channels_first(shape):
        if kind == "image":
            raise ValueError(
                f"a sample has shape {shape}; an image is height x width, with 1 or 3 channels "
                "first or last. --kind array keeps any shape"
            )
        has_channels = len(shape) > 3 or shape[-1] < min(*shape[:-1], MOST_CHANNELS + 1)
        return ArrayEncoder(shape if has_channels or options.shape else (*shape, 1))
    is_long = len(shape) == 2 and max(shape) >= 3 * min(shape)
    if is_long and kind is None and first.dtype != np.uint8 and not options.shape:
        note(
            f"Samples of {shape[0]}x{shape[1]} are read as steps by channels. --kind image reads "
            "them as grey images."
        )
        return SequenceEncoder(shape)
    if len(shape) == 2 and kind is None and (is_long or first.min() < 0):
        note(
            f"Samples of {shape[0]}x{shape[1]} are read as grey images. --kind sequence reads them "
            "as steps by channels."
        )
    return PixelEncoder(first, shape, options)


def are_ids(values: Array) -> bool:
    """Return whether all values that are not missing could index an embedding table."""
    known = values[~np.isnan(values)]
    return bool(((known >= 0) & (known <= HIGHEST_ID) & (known == np.rint(known))).all())


def are_tokens(x: Array, is_table: bool) -> bool:
    """Return whether the rows are token ids, which must never be scaled.

    Tokens have the same distribution in every position. So may a table's marks in several exams, so
    in a table only padding counts as evidence.
    """
    if x.ndim != 2 or x.shape[1] < 2 or not are_ids(rows := x[:EXAMINED_ROWS]):
        return False
    # A maximum of 255 is more likely the white of flattened images.
    if not rows.max() > FEWEST_TOKENS or rows.max() == 255:
        return False
    used = rows > 0
    if _is_padded(used) or _is_padded(used[:, ::-1]):
        return True
    if is_table or rows.min() > LOWEST_TOKEN:
        return False
    means = (
        rows.sum(axis=0, dtype=np.float64)[used.any(axis=0)] / used.sum(axis=0)[used.any(axis=0)]
    )
    return bool(np.median(np.abs(means - np.median(means))) < 0.2 * rows[used].std())


def _is_padded(used: Array) -> bool:
    """Return whether the rows have several lengths, with zeros only after their ends."""
    is_tail = not (used[:, 1:] > used[:, :-1]).any()
    return is_tail and len(np.unique(used.sum(axis=1))) > 3
