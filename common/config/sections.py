"""What all of the config's tables have in common."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedpace.common.errors import suggest
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.plugins import Plugin
from fedpace.common.tasks.metrics import METRICS

ROUND_LIMIT = 10**9
"""Also the default under a budget of time, where it stands for no limit."""

Count = Annotated[int, Field(ge=1, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]


def _option(value: Any) -> float | str:
    """A command line has only text, so whatever spells a number or a truth value is one."""
    if not isinstance(value, int | float | str):
        raise ValueError("should be a number or a text")
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+,\d+", value):
        raise ValueError("should have a point if it is a number, or no comma if it is a text")
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except ValueError:
        return str(value)
    if not math.isfinite(number):
        raise ValueError("should be a finite number")
    return number


Option = Annotated[Any, PlainValidator(_option)]
"""For a user's own code: a number or a text."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("should not be true or false")
        return value


def with_defaults_of(
    given: dict[str, Any], table: str, switch: str, choices: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """Fill in the keys that the switch's choice brings, and refuse those of other choices.
    The first choice is the default."""
    given = {key: value for key, value in given.items() if value is not None}
    choice = str(given.get(switch, next(iter(choices))))
    for key in given if choice in choices else []:
        users = [name for name, keys in choices.items() if key in keys]
        if users and choice not in users:
            raise ValueError(
                f"{table}.{key} does nothing while {table}.{switch} is {choice}. It goes with "
                f"{', '.join(users)}."
            )
    return choices.get(choice, {}) | given


METHODS: dict[str, dict[str, Any]] = {"none": {}, "float16": {}, "int8": {}, "topk": {"share": 0.1}}
_SECURE = {"neighbours", "threshold", "range"}


class Data(Section):
    path: str | None = None
    """A prepared dataset. Without one, the run trains on the FedProx paper's Synthetic(1,1)."""


class Model(Section):
    name: str | None = None
    """A built-in model, `file.py:build` or a `.keras` file. By default it is the dataset's."""
    weights: str | None = None
    """A saved model or a finished run to start from."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is None or name in ARCHITECTURES or Plugin.named(name):
            return name
        own = "A model of your own is written file.py:build, or is a .keras file."
        raise ValueError(f"is no built-in model. {suggest(name, ARCHITECTURES)} {own}")


class Stragglers(Section):
    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The part of each cohort that is drawn to straggle."""
    unit: Literal["step", "epoch"] = "step"
    """With `epoch`, drawn stragglers do whole epochs."""
    deadline: Seconds | None = None
    """In place of a share, the seconds that each user may train."""
    grace: Seconds = 10.0
    """Further seconds that the server waits for each reply. Under `flwr run` it is 120."""

    @model_validator(mode="after")
    def _drawn_or_measured(self) -> Self:
        if self.share and self.deadline:
            raise ValueError(
                "stragglers.share draws stragglers and stragglers.deadline measures them. Keep one."
            )
        return self


class Evaluation(Section):
    every: Count = 10
    """Rounds between evaluations. The first and the last round have one too."""
    users: Count | None = None
    """Score only so many users, drawn once by the seed. By default all are scored."""
    validation: BelowOne = 0.0
    """The share of each user's training data that is held out, rounded down."""
    metric: str | None = None
    """`accuracy`, `balanced_accuracy`, `auc`, `rmse`, `mae`, `loss` or one of the model's own. By
    default it is `accuracy`, or `rmse` in regression."""
    better: Literal["higher", "lower"] | None = None
    """For a metric of the model's own that does not say which way is better."""
    finetune_epochs: Annotated[int, Field(ge=0, le=10**6)] = 0
    """Also score each user after it has trained so long on its own data."""
    finetune_lr: Positive | None = None
    """The rate of that training. By default it is `train.lr`."""

    @model_validator(mode="after")
    def _better_needs_an_own_metric(self) -> Self:
        if self.better and self.metric in (None, *METRICS):
            raise ValueError("eval.better is only for an eval.metric that the model brings.")
        if self.finetune_lr and not self.finetune_epochs:
            raise ValueError("eval.finetune_lr does nothing without eval.finetune_epochs.")
        return self


class Log(Section):
    tensorboard: bool = False
    """Also write event files."""


class Measure(Section):
    dissimilarity: bool = False
    """Add the spread of all users' gradients to evaluated rounds."""
    inexactness: bool = False
    """Add FedProx's gamma to evaluated rounds."""


class Stop(Section):
    target: Positive | None = None
    """Stop at this validation score."""
    patience: Count | None = None
    """Stop after so many evaluations whose validation score has not beaten the best."""
    tolerance: NonNegative = 0.0
    """By how much a score has to beat the best."""
    fleet_seconds: Annotated[float, Field(ge=1e-3, le=10**9)] | None = None
    """Stop after this much fleet time."""

    @model_validator(mode="after")
    def _tolerance_needs_patience(self) -> Self:
        if self.tolerance and not self.patience:
            raise ValueError("stop.tolerance does nothing without stop.patience.")
        return self

    @property
    def early(self) -> bool:
        return bool(self.target or self.patience)


class Privacy(Section):
    clip: Positive | None = None
    """The largest norm of a user's change. It turns on differential privacy."""
    noise_multiplier: Annotated[NonNegative, Field(le=10**6)] | None = None
    """The noise, as a multiple of the clip."""
    epsilon: Annotated[float, Field(ge=0.01, le=10**4)] | None = None
    """In place of the noise, what the whole run may spend."""
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The delta at which epsilon is given. By default it is 1e-5, and ten times less for each
    tenfold beyond 10,000 users."""
    noise: Literal["secret", "seeded"] | None = None
    """By default it is `secret`. Seeded noise can be replayed, and so gives no guarantee."""
    public_schema: bool = False
    """Your word that the dataset's schema is public."""
    secure_aggregation: bool = False
    """The server sees only each round's sum."""
    neighbours: Annotated[int, Field(ge=2, le=1000, multiple_of=2)] | None = None
    """With how many others a user shares its masks. By default it is 16, or twice log2 of the
    cohort if that is more."""
    threshold: Share | None = None
    """The share of a user's holders that has to answer. By default it is a third."""
    range: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    """The largest size of a value in a change, beyond which the run stops. By default it is 16."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in given.items() if value is not None}
        if "clip" not in given:
            # Formats 1 to 3 of run.json hold these two for every run.
            is_stored = (given.get("delta"), given.get("noise")) == (1e-5, "seeded")
            return given | ({"delta": None, "noise": None} if is_stored else {})
        has_noise = str(given.get("noise_multiplier")) not in ("0", "0.0")
        return {"noise": "secret" if has_noise else "seeded"} | given

    @model_validator(mode="after")
    def _nothing_goes_unused(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        noises = given & {"noise_multiplier", "epsilon"}
        if len(noises) > 1:
            raise ValueError("privacy.epsilon settles privacy.noise_multiplier. Keep one.")
        if given - {"secure_aggregation", *_SECURE} and not (self.clip and noises):
            raise ValueError(
                "Privacy needs both privacy.clip and privacy.epsilon or privacy.noise_multiplier."
            )
        for key in [] if self.secure_aggregation else sorted(given & _SECURE):
            raise ValueError(f"privacy.{key} does nothing without privacy.secure_aggregation.")
        if self.range and self.clip:
            raise ValueError("privacy.range does nothing, as no value passes privacy.clip.")
        return self


class Compression(Section):
    method: Literal["none", "float16", "int8", "topk"] = "none"
    """How users send their changes."""
    share: Share | None = None
    """The part of a change that `topk` sends. By default it is 0.1."""
    error_feedback: bool = False
    """A user adds what `topk` left out to its next change."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_defaults_of(given, "compression", "method", METHODS)

    @model_validator(mode="after")
    def _feedback_needs_topk(self) -> Self:
        if self.error_feedback and self.method != "topk":
            raise ValueError("compression.error_feedback goes with compression.method = topk.")
        return self


class Nodes(Section):
    wait: Seconds = 300.0
    """Seconds to wait for nodes to join, or for one to return when all are gone."""
    timeout: Seconds = 3600.0
    """Seconds to wait for a reply that has no deadline, such as an evaluation."""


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
    name: str = "uniform"
    """`uniform`, `oort`, `power-of-choice` or `file.py:Class`."""
    explore: Fraction | None = None
    """Oort's share of places for users who were never asked. By default it is 0.9."""
    explore_decay: Share | None = None
    """Each round multiplies that share by this. By default it is 0.95."""
    explore_floor: Fraction | None = None
    """The share falls no further than this. By default it is 0.2."""
    pace: Share | None = None
    """Oort prefers the duration of this quantile of the users. By default it is 0.1."""
    penalty: Annotated[NonNegative, Field(le=10)] | None = None
    """It multiplies a slower user's score by (preferred / own) to this power. By default it is
    2."""
    candidates: Count | None = None
    """How many users power of choice draws. By default it is twice the cohort."""
    loss: Literal["full", "batch", "last"] | None = None
    """Which loss it ranks them by. By default it is `full`."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for a selector of your own."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        name = str(given.get("name", "uniform"))
        own: dict[str, dict[str, Any]] = {name: {}} if Plugin.named(name) else {}
        name = name if own else name.lower().replace("_", "-")
        return with_defaults_of(given | {"name": name}, "selection", "name", SELECTORS | own)

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name in SELECTORS or Plugin.named(name):
            return name
        own = "A selector of your own is written file.py:Class."
        raise ValueError(f"is no built-in selector. {suggest(name, SELECTORS)} {own}")

    @model_validator(mode="after")
    def _nothing_goes_unused(self) -> Self:
        if self.options and not self.is_custom:
            raise ValueError("selection.options are for a selector from a file of your own.")
        if (self.explore or 0) < (self.explore_floor or 0):
            raise ValueError(
                f"selection.explore falls to selection.explore_floor, which is "
                f"{self.explore_floor:g}, so it cannot start below that. Lower the floor too."
            )
        return self

    @property
    def is_custom(self) -> bool:
        return self.name not in SELECTORS
