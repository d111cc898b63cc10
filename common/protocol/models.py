"""How server and nodes name a model, and the steps that it will take."""

from collections.abc import Mapping
from typing import Self

from pydantic import NonNegativeInt, PositiveInt

from common.errors import InputError
from common.model.identity import ModelId
from common.own_code import OwnCode
from common.protocol.content import Content

# Raised whenever a change to an engine changes a result's bytes. The earlier ones stay, for the
# runs that recorded them. 1 takes any model's outputs for logits, and sends its frozen weights.
# 2 trains dense models op by op. 3 gives BatchNorm batches of any size.
ARITHMETIC = 4


class EngineId(Content):
    """The defaults are those of every run from before engines had names."""

    name: str = "tensorflow"
    arithmetic: int = 1

    def __str__(self) -> str:
        return f"{self.name} (arithmetic {self.arithmetic})"


class ObjectiveId(Content):
    """As with a model, never a path that a node would open."""

    name: str
    source_sha256: str
    options: tuple[tuple[str, float | str], ...] = ()

    @classmethod
    def of(cls, name: str, options: Mapping[str, float | str]) -> Self:
        if not (code := OwnCode.named(name)):
            raise InputError(f"An objective is written file.py:Class, not {name}.")
        digest, pairs = code.digest("objective"), tuple(sorted(options.items()))
        return cls(name=code.member, source_sha256=digest, options=pairs)


class Personal(Content):
    """The weights of which each user has its own."""

    positions: list[NonNegativeInt]
    pull: float | None = None
    """Ditto's lambda. With one, they are a second model beside the shared one."""


class ModelUse(Content):
    """All that a node must know to compute with a model. Every task says it, since some runtimes
    give each task to another process."""

    id: ModelId
    engine: EngineId = EngineId(arithmetic=ARITHMETIC)
    frozen_sha256: str | None = None
    objective: ObjectiveId | None = None
    personal: Personal | None = None
    imports_sha256: str | None = None
    """Of the user's modules that the model's and the objective's files import."""


class Recipe(Content):
    """Which terms a local step has. Each recipe is one graph, without the terms that it lacks."""

    proximal: bool = False
    momentum: bool = False
    weight_decay: bool = False
    clip: bool = False
    correction: bool = False
    adam: bool = False
    compiled: bool = False
    """The model's own optimiser makes the update."""
    weighted: bool = False
    small_batch: bool = False
    """The user has too few samples for BatchNorm to go by."""


class Padding(Content):
    """The shape to which an engine may fill up its calls, so that it compiles few of them."""

    lanes: PositiveInt = 1
    """Users side by side."""
    rows: PositiveInt = 20
    """Of a batch."""
