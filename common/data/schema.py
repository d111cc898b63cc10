"""What a dataset's samples mean, and how they were made from the source. It holds no sample."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

Kind = Literal["image", "vector", "sequence", "text", "array"]
TaskName = Literal["classification", "regression"]
MOST_CLASSES = 10_000
FEATURES = {"image": "pixels", "vector": "x", "sequence": "x", "text": "tokens", "array": "x"}


def has_light_background(images: NDArray[Any]) -> bool:
    """Whether these images, on a scale of 0 to 1, are grey and mostly near white."""
    return images.ndim == 3 and bool(images.max() <= 1 and np.median(images) > 0.9)


class _Fixed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(_Fixed):
    name: str
    categories: tuple[str, ...] = ()
    """If it has any, the column is one feature for each."""
    gap_code: float | None = None
    """A number such as -999 that stands for a gap."""

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


class Roles(_Fixed):
    """The names of a table's columns that are neither features nor the label."""

    ids: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    split: str | None = None
    time: str | None = None
    weight: str | None = None
    """Arrays have one too, if their samples are weighted."""


class Scaling(_Fixed):
    """A value becomes (value - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]

    bounded: tuple[NonNegativeInt, ...] = ()
    """The features that were constant in training. Nothing says how large their other values are,
    so those are then cut to between -1 and 1."""

    def apply(self, values: NDArray[Any]) -> NDArray[np.float32]:
        shifted = values - np.array(self.mean)
        scaled = np.divide(shifted, np.array(self.std), out=shifted).astype(np.float32)
        if bounded := list(self.bounded):
            scaled[..., bounded] = scaled[..., bounded].clip(-1, 1)
        return np.asarray(scaled)

    def undo(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(values * np.array(self.std) + np.array(self.mean), np.float64)


class Schema(_Fixed):
    kind: Kind
    shape: tuple[PositiveInt, ...]
    """Of one stored sample."""
    classes: PositiveInt
    """A model's outputs, so 1 for regression."""
    default_model: str
    class_names: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()
    """For text: a token is an index into this."""
    light_background: bool = False
    """Dark ink on white, which is inverted on reading so that the background is 0."""

    task: TaskName = "classification"
    columns: tuple[Column, ...] = ()
    """Of a table, in the order of their features."""
    label_column: str | None = None
    fill: tuple[float, ...] = ()
    """For each feature, what stands in for a gap. Scaling comes after that."""
    scaling: Scaling | None = None
    """For each feature or channel. The stored samples are scaled already."""
    target_scaling: Scaling | None = None
    """Targets are stored as they were given, and a model learns them scaled."""
    pixel_range: tuple[float, float] | None = None
    """The source's black and white, unless they were 0 and 255, or 0 and 1."""
    channels_first: bool = False
    """Whether a source's flat row of pixels has one channel after another."""

    roles: Roles = Roles()
    id_ranges: tuple[NonNegativeInt, ...] = ()
    """For each feature of a vector: one more than its highest value if it is an id for a model to
    look up, and otherwise 0. Such a feature is never scaled."""
    weight_unit: Annotated[float, Field(gt=0)] = 1
    """What the source's sample weights were divided by."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        counts = [len(self.feature_names), len(self.fill)]
        counts += [len(self.scaling.mean), len(self.scaling.std)] if self.scaling else []
        if any(count not in (0, self.channels) for count in counts[2:]) or any(
            count not in (0, self.channels, np.prod(self.shape)) for count in counts[:2]
        ):
            raise ValueError(f"its columns, fill or scaling do not fit the shape {self.shape}")
        bounded = self.scaling.bounded if self.scaling else ()
        if (
            len(self.id_ranges) not in (0, self.channels)
            or max(bounded, default=0) >= self.channels
        ):
            raise ValueError(f"its id_ranges or bounded features do not fit the shape {self.shape}")
        return self

    @property
    def feature(self) -> str:
        return FEATURES[self.kind]

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.features]

    @property
    def has_numbered_columns(self) -> bool:
        """Whether the table had no header, so that its columns go by their places from 1."""
        names = [self.label_column or "", *(column.name for column in self.columns)]
        return all(name.isdecimal() for name in names)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes' names, or else their numbers."""
        return self.class_names or tuple(map(str, range(self.classes)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample as a model gets it: grey images gain a channel axis."""
        grey = self.kind == "image" and len(self.shape) == 2
        return (*self.shape, 1) if grey else self.shape

    @property
    def row_layout(self) -> tuple[int, ...]:
        """The shape into which a source's flat row is folded."""
        return (self.channels, *self.shape[:2]) if self.channels_first else self.shape

    @property
    def channels(self) -> int:
        return self.input_shape[-1]

    @property
    def input_dtype(self) -> str:
        return "int32" if self.kind == "text" else "float32"

    @property
    def target_dtype(self) -> str:
        return "float32" if self.task == "regression" else "int32"

    def model_inputs(self, stored: NDArray[Any]) -> NDArray[Any]:
        """It may write into `stored`."""
        x = stored.astype(self.input_dtype, copy=False).reshape(len(stored), *self.input_shape)
        if self.kind == "image" and stored.dtype.kind in "iu":
            x /= 255
        if self.light_background:
            np.subtract(1, x, out=x)
        return x

    def model_targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        return self.target_scaling.apply(stored) if self.target_scaling else stored

    def __str__(self) -> str:
        target = "for regression" if self.task == "regression" else f"in {self.classes} classes"
        return f"{self.kind} samples of {'x'.join(map(str, self.shape))} {target}"


SHOWN = 8


def differences(ours: Schema, theirs: Schema) -> Iterator[str]:
    """What fills a gap and what the label column is called may differ from site to site."""
    if ours.task != theirs.task:
        yield f"one is for {ours.task} and the other for {theirs.task}"
    elif ours.labels != theirs.labels:
        yield _lists("classes", ours.labels, theirs.labels)
    # Arrays, and tables that the first release prepared, have no names to compare.
    if ours.columns and theirs.columns and ours.columns != theirs.columns:
        yield from _columns(ours, theirs)
    elif (ours.kind, ours.shape) != (theirs.kind, theirs.shape):
        yield f"one has {ours} and the other {theirs}"
    if ours.vocabulary != theirs.vocabulary:
        yield _lists("vocabularies", ours.vocabulary, theirs.vocabulary)
    if (ours.scaling, ours.target_scaling) != (theirs.scaling, theirs.target_scaling):
        both = ours.scaling and theirs.scaling
        yield "they are scaled by other means and spreads" if both else "only one is scaled"
    if bool(ours.roles.weight) != bool(theirs.roles.weight):
        yield "only one has sample weights"
    elif ours.weight_unit != theirs.weight_unit:
        yield "their sample weights are in other units"
    if ours.id_ranges != theirs.id_ranges:
        yield "their ids have other ranges"
    if ours.light_background != theirs.light_background:
        yield "only one has a light background, and is inverted"
    if ours.pixel_range != theirs.pixel_range:
        ranges = (schema.pixel_range or "the usual range" for schema in (ours, theirs))
        yield "pixels have {} in one and {} in the other".format(*ranges)


def _columns(ours: Schema, theirs: Schema) -> Iterator[str]:
    first, second = ({c.name: c.categories for c in schema.columns} for schema in (ours, theirs))
    if list(first) != list(second):
        yield _lists("columns", list(first), list(second))
    for name in [name for name in first if second.get(name, first[name]) != first[name]][:SHOWN]:
        yield _lists(f"categories of {name!r}", first[name], second[name])


def _lists(what: str, ours: Sequence[str], theirs: Sequence[str]) -> str:
    if set(ours) == set(theirs):
        return f"the {what} are in another order, {_shown(ours)} against {_shown(theirs)}"
    sides = {"first": set(ours) - set(theirs), "second": set(theirs) - set(ours)}
    only = [f"only the {side} has {_shown(sorted(own))}" for side, own in sides.items() if own]
    return f"of the {what}, {' and '.join(only)}"


def _shown(names: Sequence[str]) -> str:
    return (
        f"[{', '.join(repr(name[:40]) for name in names[:SHOWN])}{', ...' * (len(names) > SHOWN)}]"
    )


HASHED_WORD = "#{}"


class Provenance(BaseModel):
    statistics: list[str] = []
    """Of these very users, so that nobody can call them public."""
    conventions: list[str] = []
    """Read off the data or taken from another's, and yet possibly known beforehand."""


def is_hashed(vocabulary: tuple[str, ...]) -> bool:
    """No word has a `#` in it."""
    return vocabulary[2:3] == (HASHED_WORD.format(2),)


def provenance(schema: Schema, origin: dict[str, Any], is_stated: bool) -> Provenance:
    """`is_stated`: the files carry a schema. If they have no origin, their author wrote it."""
    if is_stated and not origin:
        return Provenance()
    options = origin.get("options", {})
    if "like" in options:
        return Provenance(conventions=["schema, which came from --like"])
    has_words = schema.default_model == "bag-of-words" and not is_hashed(schema.vocabulary)
    statistics = {
        "vocabulary": has_words,
        "scaling": schema.scaling or schema.target_scaling or schema.weight_unit != 1,
        "filling of gaps": schema.fill and origin.get("gaps", options.get("missing") != "drop"),
    }
    # Earlier releases did not write down whether the classes were fixed beforehand.
    is_femnist = schema.shape == (28, 28) and len(schema.class_names) == 62
    is_known = is_femnist or schema.default_model in ("char-lstm", "celeba-cnn")
    conventions = {
        "list of classes": schema.classes > 1 and not (is_known or origin.get("fixed_classes")),
        "categories": any(column.categories for column in schema.columns),
        "range of ids": bool(schema.id_ranges),
        "range and background of the pixels": schema.kind == "image" and not is_known,
    }
    return Provenance(
        statistics=[name for name, found in statistics.items() if found],
        conventions=[name for name, found in conventions.items() if found],
    )
