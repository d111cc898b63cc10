"""What a dataset's samples look like. Every file of a dataset carries all of it."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt

Kind = Literal["image", "vector", "text"]
MOST_CLASSES = 10_000
FEATURES = {"image": "pixels", "vector": "x", "text": "tokens"}


def has_light_background(images: NDArray[Any]) -> bool:
    """Whether these images, on a scale of 0 to 1, are grey and mostly near white."""
    return images.ndim == 3 and bool(images.max() <= 1 and np.median(images) > 0.9)


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind
    shape: tuple[PositiveInt, ...]
    """Of one stored sample."""
    classes: PositiveInt
    default_model: str
    class_names: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()
    """For text: a token is an index into this."""
    light_background: bool = False
    """Dark ink on white, which is inverted on reading so that the background is 0."""

    @property
    def feature(self) -> str:
        return FEATURES[self.kind]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample as a model gets it: grey images gain a channel axis."""
        grey = self.kind == "image" and len(self.shape) == 2
        return (*self.shape, 1) if grey else self.shape

    @property
    def input_dtype(self) -> str:
        return "int32" if self.kind == "text" else "float32"

    def __str__(self) -> str:
        return f"{self.kind} samples of {'x'.join(map(str, self.shape))} in {self.classes} classes"
