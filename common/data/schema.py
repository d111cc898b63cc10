"""What a dataset's samples mean, and how they were made from the source. It holds no sample."""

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
