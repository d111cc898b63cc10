"""The schema: what a dataset's samples mean, and how they were made from the source."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from fedpace.common.errors import quoted_list

Kind = Literal["image", "vector", "sequence", "text", "array"]
TaskName = Literal["classification", "regression", "multilabel", "multitask", "segmentation"]
MOST_CLASSES = 10_000
# A missing class, or a missing yes or no. A missing number is NaN.
NO_LABEL = -1
ANSWERS = "no", "yes"
# Among a sample's features, each text is a 48-bit hash in two halves. The text itself is apart.
TEXT_FEATURES = 2
FEATURES = {"image": "pixels", "vector": "x", "sequence": "x", "text": "tokens", "array": "x"}


def has_light_background(images: NDArray[Any]) -> bool:
    """Return whether these images, on a scale of 0 to 1, are grey and mostly near white."""
    return images.ndim == 3 and bool(images.max() <= 1 and np.median(images) > 0.9)


class _Frozen(BaseModel):
    """An immutable model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(_Frozen):
    """A table's column, or one of several named arrays, that became features or a label."""

    name: str
    categories: tuple[str, ...] = ()
    """The values of a categorical column, each of which is a one-hot feature."""
    gap_code: float | None = None
    """A number, such as -999, that marks a missing value."""
    shape: tuple[PositiveInt, ...] = ()
    """The shape of a sample's values, if it has an array of them."""
    is_text: bool = False
    """Whether it holds free text. With a shape it holds the text's tokens, as a model gets it."""

    @property
    def width(self) -> int:
        """The number of the column's features."""
        if self.shape:
            return math.prod(self.shape)
        return TEXT_FEATURES if self.is_text else len(self.categories) or 1

    @property
    def features(self) -> list[str]:
        """The names of the column's features."""
        if self.shape or self.is_text:
            return [f"{self.name}[{index}]" for index in range(self.width)]
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


class Roles(_Frozen):
    """The names of a table's columns that are neither features nor the label."""

    ids: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    split: str | None = None
    time: str | None = None
    weight: str | None = None
    """The column of sample weights. Arrays with sample weights set it too."""


class Scaling(_Frozen):
    """A standardisation of each feature to (value - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]

    bounded: tuple[NonNegativeInt, ...] = ()
    """The features that were constant in training. Their scale is unknown, so they are clipped to
    between -1 and 1."""

    def apply(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Return the standardised values."""
        shifted = values - np.array(self.mean)
        scaled = np.divide(shifted, np.array(self.std), out=shifted).astype(np.float32)
        if bounded := list(self.bounded):
            scaled[..., bounded] = scaled[..., bounded].clip(-1, 1)
        return np.asarray(scaled)

    def undo(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return standardised values in their original units."""
        return np.asarray(values * np.array(self.std) + np.array(self.mean), np.float64)


def _spans(columns: Sequence[Column]) -> list[tuple[Column, slice]]:
    start = 0
    return [(c, slice(start, start := start + c.width)) for c in columns]


def target_fields(targets: Sequence[Column]) -> dict[str, Any]:
    """Return the fields of a multitask's schema that follow from its targets."""
    names = tuple(name for target in targets for name in target.features)
    sizes = {"classes": len(names), "label_shape": (len(names),)}
    return {"task": "multitask", "targets": tuple(targets), "class_names": names} | sizes


class Schema(_Frozen):
    """A description of a dataset's samples, labels and preprocessing, which holds no sample."""

    kind: Kind
    shape: tuple[PositiveInt, ...]
    """The shape of one stored sample."""
    classes: PositiveInt
    """The number of a model's outputs: its classes, its yes/no labels, its numbers, or the
    sum of its targets' widths."""
    default_model: str
    class_names: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()
    """The words or characters that the tokens of a text index."""
    light_background: bool = False
    """Whether images are dark on white. They are inverted on reading, so that the background is
    0."""

    task: TaskName = "classification"
    label_shape: tuple[PositiveInt, ...] = ()
    """The shape of one sample's labels, if it has several: one for each of `labels`, or in
    segmentation a class for each pixel or token."""
    columns: tuple[Column, ...] = ()
    """A table's columns, in the order of their features."""
    label_column: str | None = None
    """The label's column. If each of several labels has its own, `class_names` has them."""
    # Left out where it is empty, since runs keep digests of their sites' schemas.
    targets: tuple[Column, ...] = Field(default=(), exclude_if=lambda targets: not targets)
    """In a multitask, the labels. Each is a number, or a class that is stored one-hot."""
    fill: tuple[float, ...] = ()
    """The value that replaces a missing one in each feature, before scaling."""
    scaling: Scaling | None = None
    """The scaling of each feature or channel, which the stored samples already have."""
    target_scaling: Scaling | None = None
    """The scaling with which a model learns the targets. They are stored unscaled."""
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
        counts = [sum(column.width for column in self.columns), len(self.fill)]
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
        if self.task == "segmentation":
            fits = (
                bool(self.label_shape) and self.label_shape == self.shape[: len(self.label_shape)]
            )
        elif self.task == "multitask":
            names = tuple(name for target in self.targets for name in target.features)
            fits = self.label_shape == (self.classes,) == (len(names),) and self.labels == names
        elif self.task == "multilabel" or (self.task == "regression" and self.classes > 1):
            fits = self.label_shape == (self.classes,)
        else:
            fits = not self.label_shape
        if not fits or bool(self.targets) != (self.task == "multitask"):
            raise ValueError(f"its label_shape does not fit the task {self.task}")
        return self

    @property
    def feature(self) -> str:
        """The name of the HDF5 array that holds the inputs."""
        return FEATURES[self.kind]

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature of a table."""
        return [name for column in self.columns for name in column.features]

    @property
    def spans(self) -> list[tuple[Column, slice]]:
        """Each column, with its place among the features."""
        return _spans(self.columns)

    @property
    def label_spans(self) -> list[tuple[Column, slice]]:
        """Each of several labels, with its place in a sample's row of labels."""
        return _spans(self.targets or [Column(name=name) for name in self.labels])

    @property
    def is_one_hot(self) -> NDArray[np.bool_]:
        """A mask of the places in a row of labels that stand for a class of one of the targets."""
        return np.array(
            [bool(t.categories) for t in self.targets for _ in range(t.width)] or [False]
        )

    @property
    def text_columns(self) -> list[Column]:
        """The columns of free text."""
        return [column for column in self.columns if column.is_text]

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The table's columns that held the labels."""
        if self.label_column:
            return (self.label_column,)
        names = tuple(target.name for target in self.targets) or self.class_names
        return names if self.has_several_labels else ()

    @property
    def has_float_labels(self) -> bool:
        """Whether labels are stored as real numbers, with NaN for a missing one."""
        return self.task in ("regression", "multitask")

    @property
    def has_several_labels(self) -> bool:
        """Whether a sample has a yes, a no or a number for each of `labels`."""
        return bool(self.label_shape) and self.task != "segmentation"

    @property
    def has_numbered_columns(self) -> bool:
        """Whether the table had no header, so that its columns are named 1, 2 and so on."""
        names = [*(self.label_columns or [""]), *(column.name for column in self.columns)]
        return all(name.isdecimal() for name in names)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes' names, or else their numbers."""
        return self.class_names or tuple(map(str, range(self.classes)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample as a model gets it, in which grey images have a channel axis."""
        grey = self.kind == "image" and len(self.shape) == 2
        return (*self.shape, 1) if grey else self.shape

    @property
    def row_layout(self) -> tuple[int, ...]:
        """The shape into which a source's flat row is folded."""
        return (self.channels, *self.shape[:2]) if self.channels_first else self.shape

    @property
    def channels(self) -> int:
        """The length of a model input's last axis."""
        return self.input_shape[-1]

    @property
    def input_dtype(self) -> str:
        """The type of a model's inputs."""
        return "int32" if self.kind == "text" else "float32"

    @property
    def target_dtype(self) -> str:
        """The type of the labels."""
        return "float32" if self.has_float_labels else "int32"

    def model_inputs(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Convert stored samples to model inputs. This may overwrite `stored`."""
        x = stored.astype(self.input_dtype, copy=False).reshape(len(stored), *self.input_shape)
        if self.kind == "image" and stored.dtype.kind in "iu":
            x /= 255
        if self.light_background:
            np.subtract(1, x, out=x)
        return x

    def model_targets(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Convert stored labels to the targets that a model learns."""
        return self.target_scaling.apply(stored) if self.target_scaling else stored

    def is_known(self, y: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask of the labels that are not missing."""
        return np.asarray(~np.isnan(y) if self.has_float_labels else y != NO_LABEL)

    def __str__(self) -> str:
        target = {
            "classification": f"in {self.classes} classes",
            "regression": f"with {self.classes} numbers" if self.label_shape else "for regression",
            "multilabel": f"with {self.classes} yes/no labels",
            "multitask": f"with the labels {quoted_list(self.label_columns)}",
            "segmentation": f"with masks of {self.classes} classes",
        }[self.task]
        if texts := self.text_columns:
            others = self.channels - sum(column.width for column in texts)
            return f"text{f' and {others} feature(s)' * bool(others)} {target}"
        return f"{self.kind} samples of {'x'.join(map(str, self.shape))} {target}"


HASHED_WORD = "#{}"
BORROWED = "schema, which came from --like"


class Provenance(BaseModel):
    """The parts of a schema that were derived from the data, and so can leak information."""

    statistics: list[str] = []
    """The parts that were computed from these users' samples, and cannot be declared public."""
    conventions: list[str] = []
    """The parts that were read from the data or from another schema, but may be public
    knowledge."""

    @property
    def is_borrowed(self) -> bool:
        """Whether the whole schema is another dataset's."""
        return BORROWED in self.conventions


def is_hashed(vocabulary: tuple[str, ...]) -> bool:
    """Return whether a vocabulary is made of hash buckets, whose `#` no real word has."""
    return vocabulary[2:3] == (HASHED_WORD.format(2),)


def provenance(schema: Schema, origin: dict[str, Any], is_stated: bool) -> Provenance:
    """Return which parts of the schema were derived from the data.

    `is_stated` says that the files store a schema. If they then have no origin, it was written by
    hand.
    """
    if is_stated and not origin:
        return Provenance()
    options = origin.get("options", {})
    if "like" in options:
        return Provenance(conventions=[BORROWED])
    has_words = schema.kind == "text" and schema.default_model == "bag-of-words"
    statistics = {
        "vocabulary": has_words and not is_hashed(schema.vocabulary),
        "scaling": schema.scaling or schema.target_scaling or schema.weight_unit != 1,
        "filling of gaps": schema.fill and origin.get("gaps", options.get("missing") != "drop"),
    }
    # Earlier releases did not write down whether the classes were fixed beforehand.
    is_femnist = schema.shape == (28, 28) and len(schema.class_names) == 62
    is_known = is_femnist or schema.default_model in ("char-lstm", "celeba-cnn")
    conventions = {
        "list of classes": schema.classes > 1
        and not (is_known or origin.get("fixed_classes"))
        and (
            any(target.categories not in ((), ANSWERS) for target in schema.targets)
            or not (schema.has_several_labels and not schema.label_column)
        ),
        "categories": any(column.categories for column in schema.columns),
        "range of ids": bool(schema.id_ranges),
        "range and background of the pixels": schema.kind == "image" and not is_known,
    }
    return Provenance(
        statistics=[name for name, found in statistics.items() if found],
        conventions=[name for name, found in conventions.items() if found],
    )
