"""The config table [algorithm]: a preset, and the independent choices that it sets."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpace.common.config.base import (
    BelowOne,
    Count,
    NonNegative,
    Option,
    Positive,
    Section,
    Share,
    known_or_custom,
    with_defaults_of,
)
from fedpace.common.plugins import Plugin

PRESETS: dict[str, dict[str, Any]] = {
    "fedavg": {},
    "fedprox": {"mu": 0.01, "partial_work": "keep"},
    "fedsgd": {},
    "fedavgm": {"server": "momentum"},
    "fedadam": {"server": "adam"},
    "fedyogi": {"server": "yogi"},
    "fedadagrad": {"server": "adagrad"},
    "fednova": {"normalize": True, "partial_work": "keep"},
    "scaffold": {"correction": "scaffold", "partial_work": "keep"},
    "fedbuff": {"schedule": "fedbuff"},
    "fedasync": {"schedule": "fedasync", "mu": 0.005},
    "heterofl": {},
    "fedrolex": {},
    "fedper": {"personal": "fedper"},
    "fedbn": {"personal": "fedbn"},
    "ditto": {"personal": "ditto"},
    "local": {"personal": "local", "partial_work": "keep"},
    "central": {"schedule": "central"},
}
# The presets that set submodel.rule.
SUBMODEL_RULES = {"heterofl": "nested", "fedrolex": "rolling"}

PERSONAL: dict[str, dict[str, Any]] = {
    "none": {},
    "fedper": {"personal_layers": None},
    "fedbn": {},
    "ditto": {"ditto_lambda": 0.1},
    "local": {},
}

_ASYNCHRONOUS = dict.fromkeys(
    ["max_staleness", "staleness_power", "staleness_knee", "staleness_slope"]
)
_ASYNCHRONOUS["staleness"] = "polynomial"
SCHEDULES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "fedbuff": _ASYNCHRONOUS,
    "fedasync": _ASYNCHRONOUS | {"alpha": 0.6},
    "central": {},
}
STALENESS: dict[str, dict[str, Any]] = {
    "polynomial": {"staleness_power": 0.5},
    "hinge": {"staleness_knee": 4, "staleness_slope": 10.0},
    "constant": {},
}

_ADAM = {"server_lr": 0.01, "beta1": 0.9, "beta2": 0.99, "tau": 0.001}
SERVERS: dict[str, dict[str, Any]] = {
    "sgd": {"server_lr": 1.0},
    "momentum": {"server_lr": 1.0, "beta1": 0.9},
    "adam": _ADAM,
    "yogi": _ADAM,
    "adagrad": {"server_lr": 0.1, "beta1": 0.0, "tau": 0.001},
}
AGGREGATES: dict[str, dict[str, Any]] = {
    "mean": {"weighting": "samples"},
    "median": {"weighting": "uniform"},
    "trimmed_mean": {"weighting": "uniform", "trim": 0.1},
    "krum": {"weighting": "uniform", "trim": 0.2, "krum_keep": 1},
}
MU_CEILING = 1.0


class Algorithm(Section):
    """The config table [algorithm], which says how users train and how updates are combined."""

    name: str = "fedavg"
    """The algorithm is a built-in preset, which changes the defaults of the keys below, or your own
    `file.py:Class`."""
    mu: NonNegative = 0.0
    """Local training adds FedProx's proximal term with this strength, which keeps a user's model
    near the global one."""
    mu_rule: Literal["fixed", "adaptive"] = "fixed"
    """With `adaptive`, mu goes up when the training loss rises, and down when the loss keeps
    falling."""
    partial_work: Literal["keep", "drop"] = "drop"
    """The server keeps or drops the update of a straggler that did not finish all its steps."""
    weighting: Literal["samples", "work", "uniform"] = "samples"
    """An update is weighted by the user's training samples (`samples`), by the samples that it
    processed (`work`), or equally (`uniform`)."""
    correction: Literal["none", "scaffold"] = "none"
    """With `scaffold`, users add SCAFFOLD's control variates to each gradient."""
    normalize: bool = False
    """If true, each update is divided by its number of local steps, as in FedNova."""
    aggregate: Literal["mean", "median", "trimmed_mean", "krum"] = "mean"
    """The server combines the users' updates with this statistic, one coordinate at a time, or with
    `krum` takes the update that is closest to its neighbours."""
    trim: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """The trimmed mean cuts this share of the updates at each end, rounded down. The default is
    0.1. Krum allows for this share of faulty updates, by default 0.2."""
    krum_keep: Count | None = None
    """Krum averages this many of the closest updates. The default is 1."""
    server: Literal["sgd", "momentum", "adam", "yogi", "adagrad"] = "sgd"
    """The server applies the aggregated update with this optimiser, which sets the defaults of the
    next four keys."""
    server_lr: Positive = 1.0
    """The server's optimiser uses this learning rate."""
    beta1: BelowOne | None = None
    """The server optimiser's momentum decays at this rate."""
    beta2: BelowOne | None = None
    """The server optimiser's second moment decays at this rate."""
    tau: Positive | None = None
    """The server's optimiser adds this to the square root of its second moment."""
    schedule: Literal["synchronous", "fedbuff", "fedasync", "central"] = "synchronous"
    """Training runs in synchronous rounds, asynchronously (`fedbuff`, `fedasync`), or on all the
    data pooled as a baseline (`central`)."""
    staleness: Literal["polynomial", "hinge", "constant"] | None = None
    """An asynchronous schedule discounts stale updates with this function. The default is
    `polynomial`."""
    staleness_power: Annotated[Positive, Field(le=100)] | None = None
    """The polynomial discount is (1 + staleness) to the power of minus this. The default is 0.5."""
    staleness_knee: Annotated[int, Field(ge=0)] | None = None
    """The hinge discount gives full weight up to this staleness. The default is 4."""
    staleness_slope: Positive | None = None
    """Past the knee, the hinge discount is 1 / (1 + slope times the excess staleness). The default
    is 10."""
    max_staleness: Annotated[int, Field(ge=0)] | None = None
    """Updates that are staler than this many server steps are discarded."""
    alpha: Share | None = None
    """`fedasync` moves the global model this share of the way to a user's model, before the
    staleness discount. The default is 0.6."""
    personal: Literal["none", "fedper", "fedbn", "ditto", "local"] = "none"
    """Each user keeps some layers (`fedper`), its BatchNormalization layers (`fedbn`), a second
    model (`ditto`) or the whole model (`local`) to itself."""
    personal_layers: str | None = None
    """`fedper` keeps these layers personal. List them with commas, by name or by index from the
    end. The default is `-1`."""
    ditto_lambda: NonNegative | None = None
    """Ditto keeps a personal model near the global one with a proximal term of this strength. The
    default is 0.1."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A custom algorithm receives this number or text as its option NAME."""

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        name = str(given.get("name", "fedavg"))
        name = name if Plugin.named(name) else name.lower()
        given = PRESETS.get(name, {}) | given | {"name": name}
        given = with_defaults_of(given, "algorithm", "schedule", SCHEDULES)
        if "staleness" in given:
            given = {"weighting": "uniform"} | given
            given = with_defaults_of(given, "algorithm", "staleness", STALENESS)
        given = with_defaults_of(given, "algorithm", "personal", PERSONAL)
        given = with_defaults_of(given, "algorithm", "server", SERVERS)
        return with_defaults_of(given, "algorithm", "aggregate", AGGREGATES)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        form = "An algorithm of your own is written file.py:Class."
        return known_or_custom(name, PRESETS, "algorithm", form)

    @field_validator("personal_layers", mode="before")
    @classmethod
    def _join_layer_names(cls, layers: Any) -> str | None:
        if layers is None:
            return None
        parts = map(str, layers) if isinstance(layers, list) else str(layers).split(",")
        if not (names := [part.strip() for part in parts if part.strip()]):
            raise ValueError("should name a layer")
        return ",".join(names)

    @model_validator(mode="after")
    def _check_compatible(self) -> Self:
        if self.aggregate != "mean" and self.weighting != "uniform":
            raise ValueError(
                f"algorithm.aggregate = {self.aggregate} counts every user alike, so "
                f"algorithm.weighting cannot be {self.weighting}. Use uniform."
            )
        if self.mu_rule == "adaptive" and self.mu > MU_CEILING:
            raise ValueError(
                f"An adaptive algorithm.mu stays from 0 to {MU_CEILING:g}. Lower it, or set "
                "algorithm.mu_rule=fixed."
            )
        if self.options and not self.is_custom:
            raise ValueError(
                "algorithm.options are for an algorithm from a file of your own. Remove them, or "
                "give an objective's options as train.options."
            )
        return self

    @property
    def is_asynchronous(self) -> bool:
        """Whether the server steps as updates arrive, without waiting for a whole cohort."""
        return self.schedule in ("fedbuff", "fedasync")

    @property
    def baseline(self) -> str | None:
        """The baseline that this is, "central" or "local", or None for a federated algorithm."""
        if self.schedule == "central":
            return "central"
        return "local" if self.personal == "local" else None

    @property
    def passes(self) -> int:
        """The number of models that a user trains at each local step."""
        return 2 if self.personal == "ditto" else 1

    def discount(self, staleness: int) -> float:
        """Return the weight factor for an update that is `staleness` server steps old."""
        if self.staleness == "hinge":
            beyond = max(0, staleness - (self.staleness_knee or 0))
            return 1 / (1 + (self.staleness_slope or 0) * beyond)
        return math.pow(1 + staleness, -(self.staleness_power or 0))

    @property
    def is_custom(self) -> bool:
        """Whether the algorithm comes from the user's own file."""
        return self.name not in PRESETS

    @property
    def title(self) -> str:
        """The algorithm's name, without the folder of a custom one."""
        return Path(self.name).name

    def __str__(self) -> str:
        if self.baseline:
            return f"{self.title} (a baseline that federates nothing)"
        mu = f"mu {self.mu:g}" + (" at first" if self.mu_rule == "adaptive" else "")
        aggregate = f"weighting {self.weighting}" if self.aggregate == "mean" else self.aggregate
        parts = [mu, f"{self.partial_work} partial work", aggregate]
        if self.personal not in ("none", self.name):
            parts.append(self.personal)
        if self.is_asynchronous:
            if self.name != self.schedule:
                parts.append(self.schedule)
            parts.append(f"{self.staleness} staleness")
        if (self.server, self.server_lr) != ("sgd", 1):
            parts.append(f"server {self.server} at {self.server_lr:g}")
        return f"{self.title} ({', '.join(parts)})"
