"""The table [algorithm]: a preset of independent parts."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpace.common.config.sections import (
    BelowOne,
    NonNegative,
    Option,
    Positive,
    Section,
    Share,
    with_defaults_of,
)
from fedpace.common.errors import suggest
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
    "fedper": {"personal": "fedper"},
    "fedbn": {"personal": "fedbn"},
    "ditto": {"personal": "ditto"},
    "local": {"personal": "local", "partial_work": "keep"},
    "central": {"schedule": "central"},
}

PERSONAL: dict[str, dict[str, Any]] = {
    "none": {},
    "fedper": {"personal_layers": None},
    "fedbn": {},
    "ditto": {"ditto_lambda": 0.1},
    "local": {},
}

_STALE = dict.fromkeys(["max_staleness", "staleness_power", "staleness_knee", "staleness_slope"])
_STALE["staleness"] = "polynomial"
SCHEDULES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "fedbuff": _STALE,
    "fedasync": _STALE | {"alpha": 0.6},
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
}
MU_CEILING = 1.0


class Algorithm(Section):
    name: str = "fedavg"
    """A preset, which sets other defaults for the keys below, or `file.py:Class`."""
    mu: NonNegative = 0.0
    """The strength of the pull to the round's global model."""
    mu_rule: Literal["fixed", "adaptive"] = "fixed"
    """An adaptive mu follows the training loss."""
    partial_work: Literal["keep", "drop"] = "drop"
    """What becomes of a straggler's unfinished work."""
    weighting: Literal["samples", "work", "uniform"] = "samples"
    """A user counts by its training samples, by the samples that it processed, or like any
    other."""
    correction: Literal["none", "scaffold"] = "none"
    """What a user adds to each gradient."""
    normalize: bool = False
    """Divide each change by its steps, as FedNova does."""
    aggregate: Literal["mean", "median", "trimmed_mean"] = "mean"
    """How the users' changes are combined."""
    trim: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """The share that the trimmed mean cuts at each end, rounded down. By default it is 0.1."""
    server: Literal["sgd", "momentum", "adam", "yogi", "adagrad"] = "sgd"
    """The server's optimiser, which sets the defaults of the next four keys."""
    server_lr: Positive = 1.0
    """Its learning rate."""
    beta1: BelowOne | None = None
    """The decay of its momentum."""
    beta2: BelowOne | None = None
    """The decay of its second moment."""
    tau: Positive | None = None
    """What is added to the root of that moment."""
    schedule: Literal["synchronous", "fedbuff", "fedasync", "central"] = "synchronous"
    """When the server steps. `central` is the baseline that has all data in one place."""
    staleness: Literal["polynomial", "hinge", "constant"] | None = None
    """What stale work weighs on an asynchronous schedule. By default it is `polynomial`."""
    staleness_power: Annotated[Positive, Field(le=100)] | None = None
    """Of the polynomial weight. By default it is 0.5."""
    staleness_knee: Annotated[int, Field(ge=0)] | None = None
    """Up to here the hinge weighs 1. By default it is 4."""
    staleness_slope: Positive | None = None
    """How fast the hinge falls from there. By default it is 10."""
    max_staleness: Annotated[int, Field(ge=0)] | None = None
    """Staler work is not used."""
    alpha: Share | None = None
    """How far `fedasync` moves towards a fresh model. By default it is 0.6."""
    personal: Literal["none", "fedper", "fedbn", "ditto", "local"] = "none"
    """What each user has of its own."""
    personal_layers: str | None = None
    """The layers that `fedper` keeps at home, by name or by place from the end, between commas. By
    default it is `-1`."""
    ditto_lambda: NonNegative | None = None
    """The pull of a user's own model to the global one. By default it is 0.1."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for an algorithm of your own."""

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
    def _known(cls, name: str) -> str:
        if name in PRESETS or Plugin.named(name):
            return name
        own = "An algorithm of your own is written file.py:Class."
        raise ValueError(f"is no built-in algorithm. {suggest(name, PRESETS)} {own}")

    @field_validator("personal_layers", mode="before")
    @classmethod
    def _as_one_text(cls, layers: Any) -> str | None:
        if layers is None:
            return None
        parts = map(str, layers) if isinstance(layers, list) else str(layers).split(",")
        if not (names := [part.strip() for part in parts if part.strip()]):
            raise ValueError("should name a layer")
        return ",".join(names)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.aggregate != "mean" and self.weighting != "uniform":
            raise ValueError(
                f"algorithm.aggregate = {self.aggregate} counts every user alike, so "
                f"algorithm.weighting cannot be {self.weighting}."
            )
        if self.mu_rule == "adaptive" and self.mu > MU_CEILING:
            raise ValueError(f"An adaptive algorithm.mu stays from 0 to {MU_CEILING:g}.")
        if self.options and not self.is_custom:
            raise ValueError(
                "algorithm.options are for an algorithm from a file of your own. An objective's "
                "are train.options."
            )
        if self.is_asynchronous and self.correction == "scaffold":
            raise ValueError(
                "SCAFFOLD (algorithm.correction) needs the control variate to stand still while "
                f"users train, and under {self.schedule} it would move."
            )
        if self.schedule == "fedasync" and self.normalize:
            raise ValueError(
                "FedNova (algorithm.normalize) scales changes, and fedasync mixes whole models. "
                "Use fedbuff."
            )
        return self

    @property
    def is_asynchronous(self) -> bool:
        return self.schedule in ("fedbuff", "fedasync")

    @property
    def baseline(self) -> str | None:
        """Which of the two, if it does not federate at all."""
        return (
            "central"
            if self.schedule == "central"
            else "local"
            if self.personal == "local"
            else None
        )

    @property
    def passes(self) -> int:
        """How many models take each of a user's steps."""
        return 2 if self.personal == "ditto" else 1

    def discount(self, staleness: int) -> float:
        """The share of its weight that work keeps, if the server took that many steps meanwhile."""
        if self.staleness == "hinge":
            beyond = max(0, staleness - (self.staleness_knee or 0))
            return 1 / (1 + (self.staleness_slope or 0) * beyond)
        return math.pow(1 + staleness, -(self.staleness_power or 0))

    @property
    def is_custom(self) -> bool:
        return self.name not in PRESETS

    @property
    def title(self) -> str:
        return Path(self.name).name

    def __str__(self) -> str:
        if self.baseline:
            return f"{self.title} (a baseline that federates nothing)"
        mu = f"mu {self.mu:g}" + (" at first" if self.mu_rule == "adaptive" else "")
        merge = f"weighting {self.weighting}" if self.aggregate == "mean" else self.aggregate
        parts = [mu, f"{self.partial_work} partial work", merge]
        if self.personal not in ("none", self.name):
            parts.append(self.personal)
        if self.is_asynchronous:
            parts += [self.schedule] * (self.name != self.schedule) + [
                f"{self.staleness} staleness"
            ]
        if (self.server, self.server_lr) != ("sgd", 1):
            parts.append(f"server {self.server} at {self.server_lr:g}")
        return f"{self.title} ({', '.join(parts)})"
