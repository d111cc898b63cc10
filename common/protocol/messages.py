"""Requests and responses, whatever carries them, and how they name a model and its steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from fedpace.common.console import one_line
from fedpace.common.data.views import View
from fedpace.common.errors import FedpaceError, InputError, summarize_error
from fedpace.common.model.identity import ModelId
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.weights import DeviceUpdate, Vector, Weights
from fedpace.common.plugins import Plugin

# A node uses it as the name of a folder.
RUN_ID = r"^[0-9a-f]{16}$"


class Content(BaseModel):
    """The base of every message's content, which travels as JSON."""

    # NaN must arrive, so that the server can say why it rejects a reply.
    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
    )


ClientState = Mapping[str, NDArray[Any]]
"""The arrays that a user keeps from one trip to the next, by name. A real node keeps them on its
disk. For a simulated one the run folder does, and the clock is not charged for them."""


class StoredState(Content):
    """Which of the states on a real node's disk a request is about."""

    run: Annotated[str, Field(pattern=RUN_ID)]
    versions: dict[str, NonNegativeInt] = {}
    """The latest accepted version of each named user that has one."""
    checkpointed: NonNegativeInt = 0
    """For a trip, the user's version in the server's checkpoint. No older one is needed again."""


@dataclass(frozen=True)
class Request:
    """A message from the server to a node, with its arrays."""

    content: Content
    weights: Weights = field(default_factory=list)
    correction: Vector | None = None
    frozen: Weights = field(default_factory=list)
    """The frozen weights, which are sent only with a `SetupRequest` or the final model."""
    client_state: ClientState = field(default_factory=dict)
    view: View | None = None
    """How the node is to read its dataset, unless as it is stored."""


@dataclass(frozen=True)
class Response:
    """A node's answer to a request, with its arrays."""

    content: Content | None
    arrays: Weights = field(default_factory=list)
    resident: DeviceUpdate | None = None
    """The weights on a device, in place of `arrays`, where node and server share a process."""
    client_state: ClientState = field(default_factory=dict)


@dataclass(frozen=True)
class RpcFailure:
    """The reason why a request got no usable response."""

    cause: Literal["raised", "malformed", "gone", "late"]
    reason: str

    @classmethod
    def because_of(cls, error: Exception) -> Self:
        """Return the failure for an exception that a node raised."""
        return cls(
            "raised",
            one_line(str(error) if isinstance(error, FedpaceError) else summarize_error(error)),
        )


MALFORMED = RpcFailure("malformed", "the reply is malformed")
TIMED_OUT = RpcFailure("late", "no reply before the cut-off")


# Raised whenever a change to an engine changes a result's bytes. Nodes must have the server's.
NUMERICS_VERSION = 6


class EngineId(Content):
    """An engine and the version of its numerics."""

    name: str = "tensorflow"
    arithmetic: int = NUMERICS_VERSION

    def __str__(self) -> str:
        return f"{self.name} (numerics version {self.arithmetic})"


class PluginId(Content):
    """A custom objective or client part, by digest. It is never a path that a node would open."""

    name: str
    source_sha256: str
    options: tuple[tuple[str, float | str], ...] = ()

    @classmethod
    def of(cls, name: str, options: Mapping[str, float | str], kind: str = "objective") -> Self:
        """Return the id of the class `file.py:Class`, with its options."""
        if not (code := Plugin.named(name)):
            raise InputError(f"The {kind} {name} names no class. Write it as file.py:Class.")
        digest, pairs = code.digest(kind), tuple(sorted(options.items()))
        return cls(name=code.member, source_sha256=digest, options=pairs)


class Personal(Content):
    """The weights of which each user has its own copy."""

    positions: list[NonNegativeInt]
    pull: float | None = None
    """Ditto's lambda. If it is set, the weights are a second model beside the shared one."""


class ModelSpec(Content):
    """All that a node must know to compute with a model. Every request carries it, since some
    runtimes give each request to another process."""

    id: ModelId
    options: ModelOptions = ModelOptions()
    engine: EngineId = EngineId()
    frozen_sha256: str | None = None
    objective: PluginId | None = None
    part: PluginId | None = None
    personal: Personal | None = None
    imports_sha256: str | None = None
    """A digest of the user's modules that the custom code imports."""
    width: Annotated[float, Field(gt=0, le=1)] = 1

    def at(self, width: float) -> Self:
        """Return the spec of the sub-model of that width."""
        return self if width == self.width else self.model_copy(update={"width": width})


class StepSpec(Content):
    """The terms that a local step has. Each spec is compiled without the terms that it lacks."""

    proximal: bool = False
    momentum: bool = False
    weight_decay: bool = False
    clip: bool = False
    correction: bool = False
    adam: bool = False
    compiled: bool = False
    """Whether the model's compiled optimiser makes the update."""
    weighted: bool = False
    private: bool = False
    """Whether it is a step of DP-SGD, which is compiled for each site's batch size."""
    small_batch: bool = False
    """Whether the user has too few samples for BatchNorm's batch statistics."""


class Padding(Content):
    """The shape to which an engine may pad its calls, so that it compiles few of them."""

    lanes: PositiveInt = 1
    """The users in one call."""
    rows: PositiveInt = 20
    """The rows of a batch."""
