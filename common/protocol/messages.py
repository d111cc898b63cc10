"""What all messages have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from fedpace.common.console import one_line
from fedpace.common.errors import FedpaceError, InputError, gist
from fedpace.common.model.identity import ModelId
from fedpace.common.model.weights import DeviceUpdate, Vector, Weights
from fedpace.common.plugins import Plugin


class Content(BaseModel):
    # NaN must arrive, so that the server can say why it rejects a reply.
    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
    )


ClientState = Mapping[str, NDArray[Any]]
"""What a user keeps from one trip to the next, by name. A real device would hold it. Here the run's
folder does, so that it outlives any node, and it travels free of charge to the clock."""


@dataclass(frozen=True)
class Request:
    content: Content
    weights: Weights = field(default_factory=list)
    correction: Vector | None = None
    frozen: Weights = field(default_factory=list)
    """Sent with an assignment, and never again."""
    client_state: ClientState = field(default_factory=dict)


@dataclass(frozen=True)
class Response:
    content: Content | None
    arrays: Weights = field(default_factory=list)
    resident: DeviceUpdate | None = None
    """In place of the arrays, only where node and server share a process."""
    client_state: ClientState = field(default_factory=dict)


@dataclass(frozen=True)
class RpcFailure:
    cause: Literal["raised", "malformed", "gone", "late"]
    reason: str

    @classmethod
    def because_of(cls, error: Exception) -> Self:
        return cls(
            "raised", one_line(str(error) if isinstance(error, FedpaceError) else gist(error))
        )


MALFORMED = RpcFailure("malformed", "the reply is malformed")
TIMED_OUT = RpcFailure("late", "no reply before the cut-off")


# Raised whenever a change to an engine changes a result's bytes. The earlier ones stay, for the
# runs that recorded them. 1 takes any model's outputs for logits, and sends its frozen weights.
# 2 trains dense models op by op. 3 gives BatchNorm batches of any size.
NUMERICS_VERSION = 4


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
        if not (code := Plugin.named(name)):
            raise InputError(f"An objective is written file.py:Class, not {name}.")
        digest, pairs = code.digest("objective"), tuple(sorted(options.items()))
        return cls(name=code.member, source_sha256=digest, options=pairs)


class Personal(Content):
    """The weights of which each user has its own."""

    positions: list[NonNegativeInt]
    pull: float | None = None
    """Ditto's lambda. With one, they are a second model beside the shared one."""


class ModelSpec(Content):
    """All that a node must know to compute with a model. Every task says it, since some runtimes
    give each task to another process."""

    id: ModelId
    engine: EngineId = EngineId(arithmetic=NUMERICS_VERSION)
    frozen_sha256: str | None = None
    objective: ObjectiveId | None = None
    personal: Personal | None = None
    imports_sha256: str | None = None
    """Of the user's modules that the model's and the objective's files import."""


class StepSpec(Content):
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
