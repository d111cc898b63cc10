"""What is said while a node joins a run."""

from typing import Annotated, Any, NamedTuple

from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from fedpace.common.data.schema import Provenance, Schema
from fedpace.common.protocol.messages import Content, EngineId, ModelSpec, Padding, StepSpec

PROTOCOL = 6


class InfoRequest(Content):
    protocol: int = PROTOCOL


class NodeInfo(Content):
    """Its users come beside it, as the one array that `user_lists.as_array` makes."""

    name: Annotated[str, Field(pattern=r"^[^\p{C}]{1,200}$")]
    data_schema: Schema
    data_stamp: str
    builtin_data: bool
    provenance: Provenance
    user_column: str | None = None
    workers: PositiveInt
    step_rate: float | None
    is_device: bool
    """A process of its own, whose times mean something."""


class SetupRequest(Content):
    model: ModelSpec
    users: bytes = b""
    """A bit for each of the node's users."""
    recipe: StepSpec = StepSpec()
    padding: Padding = Padding()
    fit_lanes: bool = False
    """Whether the node may take fewer lanes, to suit its device."""
    compare: bytes = b""
    """Likewise, those whom another node serves. Only their digests are wanted."""
    class_groups: list[list[int]] = []
    gpu: bool = False
    validation: float = 0
    seed: int = 0
    balances_classes: bool = False


class UserStats(NamedTuple):
    """A row for each of some users, in order. They go beside a `SetupResponse`, and the
    digests of those to compare follow them."""

    sizes: NDArray[Any]
    """Of train and test."""
    digests: NDArray[Any]
    grouped: NDArray[Any]
    """Training samples in each of the groups of classes that the server asked about."""
    held_out: NDArray[Any]
    """One column: how many of the training samples are for validation."""


class LabelStats(Content):
    """All of a node's training labels, from which the server works out the best guess."""

    samples: NonNegativeInt = 0
    counts: dict[int, NonNegativeInt] = {}
    total: float = 0
    weights: dict[int, float] = {}
    """The sum of each class's sample weights, if there are such and classes are to be balanced."""


class SetupResponse(Content):
    targets: LabelStats = LabelStats()
    engine: EngineId = EngineId()
    platform: str
    arithmetic: str
    """A digest of one trial step: nodes that differ here will give other low bits."""
    repeatable: bool
    keeps_statistics: bool
    """Whether training changes weights that are not trainable, as BatchNorm does."""
    lanes: PositiveInt = 1
    had_frozen: bool = True
    """Whether the node's own build of the model has the run's frozen weights."""
