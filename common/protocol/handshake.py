"""The messages by which a node joins a run: first its description, then its setup."""

from typing import Annotated, Any, NamedTuple, Self

from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from fedpace.common.config import Config
from fedpace.common.config.privacy import Method
from fedpace.common.data.schema import Provenance, Schema
from fedpace.common.model.text import Cuts
from fedpace.common.protocol.messages import RUN_ID, Content, EngineId, ModelSpec, Padding, StepSpec
from fedpace.common.protocol.secure import Key, SumMasks

PROTOCOL = 9


class Terms(Content):
    """What the server means to do, by which a site can decline before it has sent anything."""

    run: Annotated[str, Field(pattern=RUN_ID)] | None = None
    trains: bool = True
    """False if the server only wants statistics."""
    secure_aggregation: bool = False
    privacy: Method | None = None
    is_secret: bool = False
    epsilon: float | None = None
    delta: float | None = None
    metric: str | None = None
    rows_per_trip: PositiveInt | None = None
    """The samples that a trip's planned steps see, unless it takes whole epochs."""

    @classmethod
    def of(cls, config: Config, run: str | None = None) -> Self:
        """Return the terms of a run with that config."""
        privacy, steps, size = config.privacy, config.train.steps, config.train.batch_size
        return cls(
            run=run,
            secure_aggregation=privacy.secure_aggregation,
            privacy=privacy.method,
            is_secret=privacy.noise == "secret" and privacy.noise_multiplier != 0,
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            metric=config.eval.metric,
            rows_per_trip=steps * size if steps and size != "full" else None,
        )


class InfoRequest(Content):
    """The server's first request, which asks a node to describe itself."""

    protocol: int = PROTOCOL
    terms: Terms = Terms()


class NodeInfo(Content):
    """A node's description of itself. Its users come with it, as the array of
    `user_lists.as_array`."""

    name: Annotated[str, Field(pattern=r"^[^\p{C}]{1,200}$")]
    site: str | None = None
    """The site that its certificate names. The server fills this in, whatever the node says."""
    data_schema: Schema
    """Only an outline, unless the node `sends_digests`."""
    schema_digest: Annotated[str, Field(max_length=64)] | None = None
    """A digest of the schema's statistics, or None if the node would not tell them."""
    data_stamp: str
    builtin_data: bool
    provenance: Provenance
    user_column: str | None = None
    workers: PositiveInt
    step_rate: float | None
    width: Annotated[float, Field(gt=0, le=1)] | None = None
    """The widest sub-model that its operator lets it train."""
    is_device: bool
    """Whether it is a process of its own, whose times mean something."""
    keeps_state: bool = False
    """Whether it keeps its users' state on its own disk."""
    sends_digests: bool = True
    """Whether it runs on the server's own data, so that digests of it give nothing away."""
    sum_key: Key
    """Its public key for masking its part in a sum over nodes."""
    wants_model: bool = False
    """Whether it is to be given the final model."""
    shares_model: bool = False
    """Whether other sites may score a model that it has trained alone."""


class SetupRequest(Content):
    """The request that gives a node its users, and the model and steps to compile."""

    model: ModelSpec
    users: bytes = b""
    """A bit for each of the node's users, set for those that it is to serve."""
    widths: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(max_length=32)] = []
    """The sub-models to build too."""
    step_spec: StepSpec = StepSpec()
    padding: Padding = Padding()
    fit_lanes: bool = False
    """Whether the node may take fewer lanes, to suit its device."""
    labels: SumMasks | bool = True
    """Whether it is to send its label statistics, or the masks under which it is to."""
    class_groups: list[list[int]] = []
    gpu: bool = False
    validation: float = 0
    seed: int = 0
    balances_classes: bool = False


class UserStats(NamedTuple):
    """Sizes and digests, with a row for each user. These arrays come with a `SetupResponse`,
    followed by any masked label statistics."""

    sizes: NDArray[Any]
    """The numbers of training and test samples."""
    digests: NDArray[Any]
    """No columns, unless the node `sends_digests`."""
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


class DataTag(Content):
    """A digest of a real node's data under its secret key, by which the node can tell that its data
    is as before, and the server cannot test a guess."""

    scope: Annotated[str, Field(max_length=64)]
    """The same for tags with one key and one list of users. Only those can be compared."""
    value: Annotated[str, Field(max_length=64)]


class SetupResponse(Content):
    """What a node found when it built the model and read its users."""

    targets: LabelStats = LabelStats()
    tag: DataTag | None = None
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
    cuts: Cuts | None = None
    """How much of its users' text is cut. A real site does not say."""


class NotAdmitted(Content):
    """A notice that a node has to wait. It gives no reason, which could tell of other sites."""


class CompareRequest(Content):
    """One of the two steps in which the server learns whether two nodes hold the same data, and
    nothing else about it. Each node blinds digests of its own, and then the other's."""

    users: bytes = b""
    """A bit for each of the node's users, set for those to compare."""
    groups: Annotated[int, Field(ge=0, le=1024)] = 0
    """Those users are split evenly into so many groups, each with one digest."""
    points: list[Key] = []
    """The other node's blinded digests."""


class CompareResponse(Content):
    """Blinded digests."""

    points: list[Key]
