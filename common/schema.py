"""What a dataset's samples look like. Every file of a dataset carries all of it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

FEATURES = {"image": "pixels", "vector": "x", "text": "tokens"}


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["image", "vector", "text"]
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
