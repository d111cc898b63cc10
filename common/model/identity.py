"""Identifying a model and checking that it suits the data, without building it."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.pretrained.files import locate
from fedpace.common.plugins import Plugin

# No function can have this name.
PRETRAINED = "pretrained model"


class ModelId(BaseModel):
    """A model's identity as sent to nodes, which is never a path that they would open."""

    model_config = ConfigDict(frozen=True)

    name: str
    """A built-in model, the function in a user's file, or `PRETRAINED`."""
    source_sha256: str | None = None
    """The digest of that file or model, which may have any name on each machine."""

    @classmethod
    def of(cls, name: str) -> Self:
        """Identify the model that a value of model.name refers to."""
        if name in ARCHITECTURES:
            return cls(name=name)
        if not (code := Plugin.named(name)):
            return cls(name=PRETRAINED, source_sha256=locate(name).digest())
        return cls(name=code.member, source_sha256=code.digest("model"))


def check_kind(name: str, schema: Schema) -> None:
    """Raise InputError if a built-in model does not accept this kind of data."""
    kind = (
        "masks"
        if schema.task == "segmentation"
        else "free text"
        if schema.text_columns
        else schema.kind
    )
    if name in ARCHITECTURES and kind not in ARCHITECTURES[name].kinds:
        raise InputError(
            f"The model {name} does not fit this data, which is {schema}. "
            f"Try model.name={schema.default_model}."
        )
