"""Which model a name stands for, and whether it suits the data, without building it."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.plugins import Plugin


class ModelId(BaseModel):
    """How a server names a model to its nodes: never by a path that they would open."""

    model_config = ConfigDict(frozen=True)

    name: str
    """A built-in model, or the function in a user's file."""
    source_sha256: str | None = None
    """Of that file, which may have any name on each machine."""

    @classmethod
    def of(cls, name: str) -> Self:
        if name in ARCHITECTURES:
            return cls(name=name)
        if not (code := Plugin.named(name)):
            raise InputError(
                f"A model of your own is written file.py:build, or is a .keras file, not {name}."
            )
        return cls(name=code.member, source_sha256=code.digest("model"))


def check_kind(name: str, schema: Schema) -> None:
    if name in ARCHITECTURES and schema.kind not in ARCHITECTURES[name].kinds:
        raise InputError(
            f"The model {name} does not fit this data, which is {schema}. "
            f"Try model.name={schema.default_model}."
        )
