"""The config's small tables."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpace.common.config.base import (
    BelowOne,
    Count,
    NonNegative,
    Option,
    Positive,
    Seconds,
    Section,
    Share,
    known_or_custom,
    needs,
    or_auto,
    with_defaults_of,
)
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.options import MAX_RANK, MAX_TOKENS, ModelOptions, Tune
from fedpace.common.model.pretrained.files import is_pretrained
from fedpace.common.plugins import Plugin
from fedpace.common.tasks.metrics import METRICS

ROUND_LIMIT = 10**9
"""The most rounds that a run may have. Under a time budget it is the default, and means no
limit."""

METHODS: dict[str, dict[str, Any]] = {"none": {}, "float16": {}, "int8": {}, "topk": {"share": 0.1}}


class Data(Section):
    """The config table [data], which names the dataset."""

    path: str | None = None
    """The run trains on this prepared dataset. Without one, it uses the FedProx paper's
    Synthetic(1,1)."""


class Model(Section):
    """The config table [model], which names the model and its initial weights."""

    name: str | None = None
    """The model is a built-in one, `file.py:build`, a `.keras` file, or a pretrained one as
    `hf://OWNER/NAME` or as its folder. By default it is the dataset's default model."""
    weights: str | None = None
    """Training starts from the weights of this saved model or finished run."""
    tune: Tune | None = None
    """What trains in a pretrained model: a new `head` on the frozen model, which is the default,
    `lora` adapters and the head, or `all`."""
    rank: Annotated[Count, Field(le=MAX_RANK)] | None = None
    """The rank of the adapters on a device of full width. By default it is 16."""
    max_tokens: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    """A text is cut after this many tokens. By default it is a pretrained model's own limit, and
    otherwise 256 words."""

    @property
    def options(self) -> ModelOptions:
        """The keys that a node needs to build the model."""
        return ModelOptions(
            **self.model_dump(include=set(ModelOptions.model_fields), exclude_none=True)
        )

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        if self.tune and not is_pretrained(self.name):
            raise ValueError(
                "model.tune is for a pretrained model. Set model.name=hf://OWNER/NAME, or remove "
                "it."
            )
        if self.rank and self.tune != "lora":
            raise needs("model.rank", "model.tune=lora")
        return self

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is None or name.startswith("hf://") or Path(name).is_absolute():
            return name
        form = (
            "A model of your own is written file.py:build, or is a .keras file, and a pretrained "
            "one is hf://OWNER/NAME or a folder."
        )
        return known_or_custom(name, ARCHITECTURES, "model", form)


class Stragglers(Section):
    """The config table [stragglers], which says which users do not finish their local steps."""

    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """This share of each cohort is picked at random to straggle."""
    unit: Literal["step", "epoch"] = "step"
    """Random stragglers stop after any step, or with `epoch` only after a whole epoch."""
    deadline: (
        Annotated[
            Seconds | Literal["auto"], or_auto("a number of seconds above 0 and up to 10,000,000")
        ]
        | None
    ) = None
    """Each user may train for this many seconds. With `auto`, the server sets the deadline of each
    round from the times that it has seen. Use it instead of `stragglers.share`."""
    grace: Seconds = 10.0
    """The server waits this many seconds past the deadline for each response. Under `flwr run` the
    default is 120."""

    @model_validator(mode="after")
    def _check_exclusive(self) -> Self:
        if self.share and self.deadline:
            raise ValueError(
                "stragglers.share draws stragglers and stragglers.deadline measures them. Keep one."
            )
        return self

    @property
    def fixed_deadline(self) -> float | None:
        """The deadline, if it is a number."""
        return None if self.deadline == "auto" else self.deadline

    def cut_off(self, deadline: float) -> float:
        """Return how long the server waits for a trip with that deadline. An automatic one may be
        on any scale, so its grace grows with it."""
        return deadline + (self.grace if self.fixed_deadline else max(self.grace, deadline))


class Faults(Section):
    """The config table [faults], which makes some users faulty, to test a robust aggregate."""

    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """This share of the users, and at least one, is faulty in every round. The seed chooses
    them."""
    kind: Literal["flipped_labels", "scaled_update"] = "flipped_labels"
    """A faulty user trains with its classes in reverse order, or multiplies its update."""
    factor: float | None = None
    """`scaled_update` multiplies by this. The default is -10."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        kinds: dict[str, dict[str, Any]] = {"flipped_labels": {}, "scaled_update": {"factor": -10}}
        if "kind" in given and "share" not in given:
            raise needs("faults.kind", "faults.share")
        return with_defaults_of(given, "faults", "kind", kinds)


class Evaluation(Section):
    """The config table [eval], which says when and how the model is scored."""

    every: Count = 10
    """The model is evaluated at this interval in rounds, and in the first and the last round."""
    users: Count | None = None
    """Only this many users are scored, sampled once by the seed. By default all are scored."""
    validation: BelowOne = 0.0
    """This share of each user's training samples, rounded down, is held out for validation."""
    metric: str | None = None
    """The main score is a built-in one, such as `accuracy`, `auc`, `rmse`, `macro_f1` or `loss`, or
    a metric that the model was compiled with. The default depends on the task."""
    better: Literal["higher", "lower"] | None = None
    """A metric of the model that does not declare which way is better is ranked this way."""
    finetune_epochs: Annotated[int, Field(ge=0, le=10**6)] = 0
    """Each user is also scored after fine-tuning on its own data for this many epochs."""
    finetune_lr: Positive | None = None
    """Fine-tuning uses this learning rate. The default is `train.lr`."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.better and self.metric in (None, *METRICS):
            raise ValueError(
                "eval.better is only for an eval.metric that the model was compiled with. Remove "
                "it, or name such a metric."
            )
        if self.finetune_lr and not self.finetune_epochs:
            raise needs("eval.finetune_lr", "eval.finetune_epochs")
        return self


class Log(Section):
    """The config table [log], which turns on extra output."""

    tensorboard: bool = False
    """If true, the run also writes TensorBoard event files."""


class Measure(Section):
    """The config table [measure], which turns on extra diagnostics."""

    dissimilarity: bool = False
    """If true, evaluated rounds record how much the users' gradients differ."""
    inexactness: bool = False
    """If true, evaluated rounds record FedProx's gamma, which says how inexactly users solve their
    local problems."""


class Stop(Section):
    """The config table [stop], which ends a run before its last round."""

    target: Positive | None = None
    """The run stops when the validation score reaches this value."""
    patience: Count | None = None
    """The run stops after this many evaluations in a row without a better validation score."""
    tolerance: NonNegative = 0.0
    """A score counts as better only if it beats the best one by this much."""
    fleet_seconds: Annotated[float, Field(ge=1e-3, le=10**9)] | None = None
    """The run stops after this many seconds of fleet time."""

    @model_validator(mode="after")
    def _tolerance_needs_patience(self) -> Self:
        if self.tolerance and not self.patience:
            raise needs("stop.tolerance", "stop.patience")
        return self

    @property
    def early(self) -> bool:
        """Whether the validation score can stop the run."""
        return bool(self.target or self.patience)


class Compression(Section):
    """The config table [compression], which shrinks the users' uploads."""

    method: Literal["none", "float16", "int8", "topk"] = "none"
    """Users compress their updates with this method."""
    share: Share | None = None
    """`topk` sends this share of an update's values, the largest ones. The default is 0.1."""
    error_feedback: bool = False
    """If true, a user adds what `topk` left out to its next update."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_defaults_of(given, "compression", "method", METHODS)

    @model_validator(mode="after")
    def _feedback_needs_topk(self) -> Self:
        if self.error_feedback and self.method != "topk":
            raise needs("compression.error_feedback", "compression.method = topk")
        return self


class Nodes(Section):
    """The config table [nodes], which sets how long the server waits for nodes."""

    wait: Seconds = 300.0
    """The server waits this many seconds for nodes to join, or to return when all are gone."""
    timeout: Seconds = 3600.0
    """The server waits this many seconds for a response without a deadline, such as scores."""


Fraction = Annotated[float, Field(ge=0, le=1)]

SELECTORS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "oort": {
        "explore": 0.9,
        "explore_decay": 0.95,
        "explore_floor": 0.2,
        "pace": 0.1,
        "penalty": 2,
    },
    "power-of-choice": {"candidates": None, "loss": "full"},
}


class Selection(Section):
    """The config table [selection], which says how each round's users are selected."""

    name: str = "uniform"
    """Users are selected by `uniform`, `oort`, `power-of-choice` or your own `file.py:Class`."""
    explore: Fraction | None = None
    """Oort starts by filling this share of the cohort with users who were never selected. The
    default is 0.9."""
    explore_decay: Share | None = None
    """Oort multiplies its exploration share by this after each round. The default is 0.95."""
    explore_floor: Fraction | None = None
    """Oort's exploration share never falls below this. The default is 0.2."""
    pace: Share | None = None
    """Oort's preferred duration starts at this quantile of the users' durations. The default is
    0.1."""
    penalty: Annotated[NonNegative, Field(le=10)] | None = None
    """Oort multiplies a slower user's score by (preferred duration / its duration) to this power.
    The default is 2."""
    candidates: Count | None = None
    """Power of choice samples this many candidates. The default is twice the cohort."""
    loss: Literal["full", "batch", "last"] | None = None
    """Power of choice ranks candidates by their loss on all their data (`full`, the default), on
    one batch (`batch`), or as last reported (`last`)."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A custom selector receives this number or text as its option NAME."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        name = str(given.get("name", "uniform"))
        custom: dict[str, dict[str, Any]] = {name: {}} if Plugin.named(name) else {}
        name = name if custom else name.lower().replace("_", "-")
        return with_defaults_of(given | {"name": name}, "selection", "name", SELECTORS | custom)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        form = "A selector of your own is written file.py:Class."
        return known_or_custom(name, SELECTORS, "selector", form)

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.options and not self.is_custom:
            raise ValueError(
                "selection.options are for a selector from a file of your own. Remove them, or set "
                "selection.name=file.py:Class."
            )
        if (self.explore or 0) < (self.explore_floor or 0):
            raise ValueError(
                f"selection.explore falls to selection.explore_floor, which is "
                f"{self.explore_floor:g}, so it cannot start below that. Lower the floor too."
            )
        return self

    @property
    def is_custom(self) -> bool:
        """Whether the selector comes from the user's own file."""
        return self.name not in SELECTORS
