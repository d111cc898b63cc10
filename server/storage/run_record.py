"""run.json: what was run, where, and how it ended."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.data.schema import TaskName
from fedpace.common.files import read_record
from fedpace.common.model.identity import ModelId
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId, Personal
from fedpace.common.tasks.metrics import METRICS, CompiledMetric, Metric
from fedpace.server.local_training import PLAIN_SGD
from fedpace.server.state import Reason

FORMAT = 4
FILE_NAME = "run.json"
# 1 took any schema and any fleet for public, and drew stragglers by users' places in order of size.
PRIVACY_RULES = 2
# Under 1, an adaptive mu followed each cohort's own loss, and mu shortened FedNova's step.
# Up to 2, Oort explored by a user's whole size, and a secure sum clipped what passed its range.
ALGORITHM_RULES = 3


class Rules(NamedTuple):
    """What later releases do otherwise, and a run keeps to as it began."""

    privacy: int = PRIVACY_RULES
    algorithm: int = ALGORITHM_RULES
    draws_by_trial: bool | None = None
    """None until the number of users decides it."""


NEWEST_RULES = Rules()


class Runtime(BaseModel):
    """Enough to start the same runtime again. It holds no secret, only where one is."""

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
    ray_address: str | None = None


class DatasetRecord(BaseModel):
    fingerprint: str
    users: int
    train_samples: int
    test_samples: int
    classes: int
    default_model: str
    task: TaskName = "classification"
    user_column: str | None = None
    """Of the table that it came from, if that was named."""


class NodeRecord(BaseModel):
    name: str
    users: int
    step_rate: float | None
    platform: str
    arithmetic: str


class PrivacyRecord(BaseModel):
    epsilon: float | None
    """None where there is no guarantee."""
    delta: float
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
    format: int = FORMAT
    status: Literal["running", "complete", "interrupted", "failed", "diverged"] = "running"
    config: Config
    runtime: Runtime = Runtime()
    replay_of: str | None = None
    rounds_done: int = 0
    ledger_rows: int | None = None
    """In those rounds. The first release did not count them."""
    fleet_seconds: float | None = None
    """Of `stop.fleet_seconds`, those that the rounds have used."""
    metric: str = "accuracy"
    compiled_metrics: list[CompiledMetric] = []
    guess: float | None = None
    """What always guessing the commonest class, or the mean, scores on the test samples."""
    resolution: float | None = None
    """The least step of the score that the test samples can show."""
    stopped: Reason | None = None
    privacy: PrivacyRecord | None = None
    privacy_rules: int = 1
    algorithm_rules: int = 1
    draws_by_trial: bool = False
    """Whether cohorts are found without listing the available users, which gives other ones."""
    noise_multiplier: float | None = None
    """What `privacy.epsilon` came to."""
    model_sha256: str | None = None
    model: ModelId | None = None
    outputs: Literal["logits", "softmax", "sigmoids", "logit", "sigmoid", "value"] | None = None
    """What the model gives."""
    initial_sha256: str | None = None
    """Of the weights with which the run began, wherever they came from."""
    frozen_sha256: str | None = None
    algorithm_sha256: str | None = None
    """Of the file, for an algorithm of one's own."""
    selector_sha256: str | None = None
    objective_sha256: str | None = None
    trace_sha256: str | None = None
    imports_sha256: str | None = None
    """Of the user's modules that any of those files import."""
    optimizer_keys: dict[str, Any] = PLAIN_SGD
    """What the model's compiled optimiser stands for in [train], whether or not it was used."""
    class_weights: list[float] | None = None
    """What `train.class_weight` came to."""
    personal: Personal | None = None
    personal_layers: list[str] = []
    """The names of those weights' layers, unless all are."""
    dataset: DatasetRecord | None = None
    engine: EngineId = EngineId()
    lanes: int | None = None
    """How many users each call trains, which may decide a GPU's low bits."""
    versions: dict[str, str] = Field(default_factory=environment.versions)
    cpu: str = Field(default_factory=environment.cpu)
    nodes: list[NodeRecord] = []
    notes: list[str] = []
    error: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("complete", "diverged")

    @property
    def score(self) -> Metric:
        rises = any(each.rises for each in self.compiled_metrics if each.name == self.metric)
        rises = self.config.eval.better == "higher" if self.config.eval.better else rises
        return METRICS.get(self.metric) or Metric(self.metric, self.metric, rises)

    @property
    def wanted_engine(self) -> EngineId:
        """Once a run has met its data, it keeps to the arithmetic that it began with."""
        newest = EngineId(name=self.config.train.engine, arithmetic=NUMERICS_VERSION)
        return self.engine if self.dataset else newest

    @property
    def wanted_rules(self) -> Rules:
        if not self.dataset:
            return Rules(PRIVACY_RULES, ALGORITHM_RULES)
        return Rules(self.privacy_rules, self.algorithm_rules, self.draws_by_trial)

    @property
    def has_superseded_algorithm(self) -> bool:
        """Whether a new run of its config would compute something else."""
        algorithm = self.config.algorithm
        differs = algorithm.mu_rule == "adaptive" or (algorithm.normalize and algorithm.mu > 0)
        return bool(self.dataset) and differs and self.algorithm_rules < 2

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = read_record(folder / FILE_NAME, cls, FORMAT, "run")
        # A model that was given from Python lies in the folder, which may have moved.
        if (code := Plugin.named(record.config.model.name)) and not code.file.exists():
            moved = Plugin(folder.resolve() / code.file.name, code.member)
            if moved.file.exists():
                record.config = record.config.with_values(model={"name": str(moved)})
        return record
