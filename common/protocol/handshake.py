"""The messages by which a node joins a run: first its description, then its setup."""

from typing import Annotated, Any, NamedTuple

from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from fedpace.common.data.schema import Provenance, Schema
from fedpace.common.protocol.messages import Content, EngineId, ModelSpec, Padding, StepSpec

PROTOCOL = 6


class InfoRequest(Content):
    """The server's first request, which asks a node to describe itself."""

    protocol: int = PROTOCOL


class NodeInfo(Content):
    """A node's description of itself. Its users come with it, as the array of
    `user_lists.as_array`."""

    name: Annotated[str, Field(pattern=r"^[^\p{C}]{1,200}$")]
    data_schema: Schema
    data_stamp: str
    builtin_data: bool
    provenance: Provenance
    user_column: str | None = None
    workers: PositiveInt
    step_rate: float | None
    is_device: bool
    """Whether it is a process of its own, whose times mean something."""


class SetupRequest(Content):
    """The request that gives a node its users, and the model and steps to compile."""

    model: ModelSpec
    users: bytes = b""
    """A bit for each of the node's users, set for those that it is to serve."""
    step_spec: StepSpec = StepSpec()
    padding: Padding = Padding()
    fit_lanes: bool = False
    """Whether the node may take fewer lanes, to suit its device."""
    compare: bytes = b""
    """The same for the users that another node serves. Only their digests are wanted."""
    class_groups: list[list[int]] = []
    gpu: bool = False
    validation: float = 0
    seed: int = 0
    balances_classes: bool = False


class UserStats(NamedTuple):
    """Sizes and digests, with a row for each user. These arrays come with a `SetupResponse`,
    followed by the digests of the users to compare."""

    sizes: NDArray[Any]
    """The numbers of training and test samples."""
    digests: NDArray[Any]
    grouped: NDArray[Any]
    """The training samples in each group of classes that the server asked about."""
    held_out: NDArray[Any]
    """One column: how many of the training samples are for validation."""


class LabelStats(Content):
    """A summary of a node's training labels, from which the server works out the baseline."""

    samples: NonNegativeInt = 0
    counts: dict[int, NonNegativeInt] = {}
    total: float = 0
    weights: dict[int, float] = {}
    """The sum of each class's sample weights, if there are such and classes are to be balanced."""


class SetupResponse(Content):
    """What a node found when it built the model and read its users."""

    targets: LabelStats = LabelStats()
    engine: EngineId = EngineId()
    platform: str
    numerics_digest: str
    """A digest of one trial step. Nodes that differ here give other low bits."""
    repeatable: bool
    keeps_statistics: bool
    """Whether training changes weights that are not trainable, as BatchNorm does."""
    lanes: PositiveInt = 1
    had_frozen: bool = True
    """Whether the node's own build of the model has the run's frozen weights."""
