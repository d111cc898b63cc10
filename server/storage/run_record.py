"""run.json: what was run, where, and how it ended."""

import secrets
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.data.schema import TaskName
from fedpace.common.files import read_record
from fedpace.common.model.identity import ModelId
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import NUMERICS_VERSION, RUN_ID, EngineId, Personal
from fedpace.common.tasks.metrics import METRICS, CompiledMetric, Metric
from fedpace.server.local_training import PLAIN_SGD
from fedpace.server.state import Reason
from fedpace.server.storage.migrations import RUN_FORMAT, upgrade_record

FORMAT = RUN_FORMAT
_OUTPUTS = "logits?|softmax|sigmoids?|values?|label_logits|label_sigmoids"
FILE_NAME = "run.json"
REPLACE_USER = "replacing one user's data"


class Runtime(BaseModel):
    """What is needed to start the same runtime again. It holds no secret, only where one is."""

    on: Literal["local", "cluster", "simulation", "server", "flower"] = "local"
    nodes: int | None = 1
    threads: int | None = None
    slow_nodes: int = 0
    step_rate: float | None = None
    listen: str | None = None
    credentials: str | None = None
    has_token: bool | None = None
    """Whether FEDPACE_TOKEN protected a server without credentials. Formats 1 to 3 do not say."""
    insecure: bool = False
    status_page: str | None = None
    """The address of a server's status page, if it was not to have the default one."""
    without: list[str] = []
    """The nodes that this resume keeps out."""
    data: list[tuple[str, str]] = []
    """For a replay of several sites' datasets, each one's name and path."""
    ray_address: str | None = None


class DatasetRecord(BaseModel):
    """The data that a run was trained on."""

    fingerprint: str | None
    """A digest of the data, which real nodes do not give."""
    sizes_fingerprint: str | None = None
    """A digest of the users' ids and sizes, for a run that has no other."""
    tags: dict[str, str] = {}
    """Real nodes' keyed digests of their data, by scope."""
    users: int
    train_samples: int
    test_samples: int
    classes: int
    default_model: str
    task: TaskName = "classification"
    scores: list[str] = []
    """The scores that its task has, if a sample has several labels."""
    user_column: str | None = None
    """The column of the source table that named the users, if any."""


class NodeRecord(BaseModel):
    """A node with which a run started, or that joined it."""

    name: str
    users: int
    step_rate: float | None
    width: float | None = None
    platform: str
    arithmetic: str
    """The digest of its numerics."""
    first_round: int = 1


class Buffers(BaseModel):
    """The parameters of BLT noise, with one of each for each buffer."""

    decays: tuple[float, ...]
    scales: tuple[float, ...]


class SiteNoise(BaseModel):
    """One site's DP-SGD."""

    noise_multiplier: float
    rate: float
    """The chance of each sample to be in a batch."""
    step_limit: int | None = None


class Calibration(BaseModel):
    """What a run's privacy settings came to, given its users."""

    noise_multiplier: float = 0
    separation: int | None = None
    buffers: Buffers | None = None
    sites: dict[str, SiteNoise] = {}
    delta: float | None = None
    """The default delta, which must not change when a larger site joins."""


class PrivacyRecord(BaseModel):
    """The privacy that a run has spent."""

    epsilon: float | None
    """Its epsilon, or None where there is no guarantee."""
    delta: float
    relation: str = REPLACE_USER
    """How the neighbouring datasets differ that the guarantee compares."""
    sampling: str
    noise: Literal["seeded", "secret"]
    epsilon_if_secret: float | None = None
    """What seeded noise of that size would have given."""

    @model_validator(mode="after")
    def _seeded_noise_guarantees_nothing(self) -> Self:
        if self.noise == "seeded" and self.epsilon is not None:
            self.epsilon, self.epsilon_if_secret = None, self.epsilon
        return self


class RunRecord(BaseModel):
    """The content of run.json."""

    format: int = FORMAT
    id: str = Field(default_factory=partial(secrets.token_hex, 8), pattern=RUN_ID)
    """The name under which nodes keep what belongs to this run."""
    status: Literal["running", "complete", "interrupted", "failed", "diverged"] = "running"
    config: Config
    runtime: Runtime = Runtime()
    replay_of: str | None = None
    rounds_done: int = 0
    ledger_rows: int | None = None
    """The ledger's rows in those rounds. Format 1 did not count them."""
    fleet_seconds: float | None = None
    """How much of `stop.fleet_seconds` the rounds have used."""
    metric: str = "accuracy"
    compiled_metrics: list[CompiledMetric] = []
    guess: float | None = None
    """The baseline: what always predicting the commonest class, or the mean, scores on the test
    samples."""
    resolution: float | None = None
    """The least step of the score that the test samples can show."""
    stopped: Reason | None = None
    privacy: PrivacyRecord | None = None
    privacy_unverified: bool = False
    """Whether it began before the checks of the guarantee, so that its epsilon is unproven."""
    earlier_methods: list[str] = []
    """What an earlier release computed for it differently from this one."""
    migrated_at_round: int | None = None
    """The last round that an earlier release ran, if this one went on under other rules."""
    noise_multiplier: float | None = None
    """What `privacy.epsilon` came to."""
    calibration: Calibration | None = None
    redrawn_rounds: int | None = 0
    """The rounds whose noise an earlier release drew and then lost in a crash, which epsilon counts
    too. It is None until such a run has been resumed."""
    model_sha256: str | None = None
    model: ModelId | None = None
    model_revision: str | None = None
    """The commit of a pretrained model that came from the hub."""
    outputs: str | None = Field(default=None, pattern=f"^({_OUTPUTS})(,({_OUTPUTS}))*$")
    """What the model gives. A multitask has a kind for each label, with commas between them."""
    initial_sha256: str | None = None
    """The digest of the weights with which the run began, wherever they came from."""
    frozen_sha256: str | None = None
    algorithm_sha256: str | None = None
    """The digest of a custom algorithm's file. The next five are those of other files."""
    selector_sha256: str | None = None
    objective_sha256: str | None = None
    part_sha256: str | None = None
    planner_sha256: str | None = None
    trace_sha256: str | None = None
    imports_sha256: str | None = None
    """The digest of the user's modules that any of those files import."""
    optimizer_keys: dict[str, Any] = PLAIN_SGD
    """What the model's compiled optimiser stands for in [train], whether or not it was used."""
    class_weights: list[float] | None = None
    """What `train.class_weight` came to."""
    personal: Personal | None = None
    personal_layers: list[str] = []
    """The names of the personal layers, unless all are personal."""
    widths: dict[float, float] = {}
    """The widths of its sub-models, each with its share of a full step's time."""
    width: float = 1
    """The width of the saved model."""
    statistics_users: list[str] = []
    """The users on whose data the saved sub-models' statistics were estimated."""
    dataset: DatasetRecord | None = None
    engine: EngineId = EngineId()
    lanes: int | None = None
    """How many users each call trains, which may decide a GPU's low bits."""
    versions: dict[str, str] = Field(default_factory=environment.versions)
    cpu: str = Field(default_factory=environment.cpu)
    nodes: list[NodeRecord] = []
    departed: list[str] = []
    """The nodes that the operator has chosen to go on without."""
    notes: list[str] = []
    error: str | None = None

    @property
    def finished(self) -> bool:
        """Whether the run has ended for good."""
        return self.status in ("complete", "diverged")

    @property
    def score(self) -> Metric:
        """The metric by which the run is judged."""
        rises = any(each.rises for each in self.compiled_metrics if each.name == self.metric)
        rises = self.config.eval.better == "higher" if self.config.eval.better else rises
        return METRICS.get(self.metric) or Metric(self.metric, self.metric, rises)

    @property
    def has_trained(self) -> bool:
        """Whether it, or the run that it replays, has already trained this model."""
        return bool(self.nodes and (self.rounds_done or self.replay_of))

    @property
    def began_earlier(self) -> bool:
        """Whether an earlier release's rules or numerics had a part in it."""
        is_old = self.earlier_methods or self.engine.arithmetic < NUMERICS_VERSION
        return bool(is_old or self.migrated_at_round)

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, fields: Any) -> Any:
        return upgrade_record(fields) if fields.get("format", FORMAT) < FORMAT else fields

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run's record, in whichever released format."""
        record = read_record(folder / FILE_NAME, cls, FORMAT, "run")
        # A model that was given from Python lies in the folder, which may have moved.
        if (code := Plugin.named(record.config.model.name)) and not code.file.exists():
            moved = Plugin(folder.resolve() / code.file.name, code.member)
            if moved.file.exists():
                record.config = record.config.with_values(model={"name": str(moved)})
        return record
