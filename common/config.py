"""An experiment's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from common.architectures import ARCHITECTURES
from common.errors import suggest

PRESETS: dict[str, dict[str, Any]] = {
    "fedavg": {"mu": 0.0, "partial_work": "drop"},
    "fedprox": {"mu": 0.01, "partial_work": "keep"},
    "fedsgd": {"mu": 0.0, "partial_work": "drop"},
}

Count = Annotated[int, Field(ge=1, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("should not be true or false")
        return value


class Data(Section):
    path: str | None = None


class Model(Section):
    name: str | None = None

    @field_validator("name")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is None or name in ARCHITECTURES or ".py:" in name:
            return name
        own = "A model of your own is written file.py:build."
        raise ValueError(f"is no built-in model. {suggest(name, ARCHITECTURES)} {own}")


class Algorithm(Section):
    name: Literal["fedavg", "fedprox", "fedsgd"] = "fedavg"
    mu: Annotated[float, Field(ge=0)] = 0.0
    partial_work: Literal["keep", "drop"] = "drop"
    weighting: Literal["samples", "work", "uniform"] = "samples"

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        name = str(given.get("name", "fedavg")).lower()
        return PRESETS.get(name, {}) | given | {"name": name}

    def __str__(self) -> str:
        parts = f"mu {self.mu:g}, {self.partial_work} partial work, weighting {self.weighting}"
        return f"{self.name} ({parts})"


class Train(Section):
    clients_per_round: Count = 10
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count | Literal["full"] = 20
    lr: Annotated[float, Field(gt=0)] = 0.1

    @model_validator(mode="before")
    @classmethod
    def _epochs_or_steps(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("steps") is None:
            return given if given.get("epochs") is not None else given | {"epochs": 1}
        if given.get("epochs") is not None:
            raise ValueError("train.epochs and train.steps are both set. Keep one.")
        return given


class Stragglers(Section):
    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    unit: Literal["step", "epoch"] = "step"
    deadline: Seconds | None = None
    grace: Seconds = 10.0

    @model_validator(mode="after")
    def _drawn_or_measured(self) -> Self:
        if self.share and self.deadline:
            raise ValueError(
                "stragglers.share draws stragglers and stragglers.deadline measures them. Keep one."
            )
        return self


class Evaluation(Section):
    every: Count = 10
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.0


class Nodes(Section):
    wait: Seconds = 300.0
    timeout: Seconds = 3600.0


class Config(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    rounds: Annotated[int, Field(ge=0, le=10**9)] = 200
    data: Data = Data()
    model: Model = Model()
    algorithm: Algorithm = Algorithm()
    train: Train = Train()
    stragglers: Stragglers = Stragglers()
    eval: Evaluation = Evaluation()
    nodes: Nodes = Nodes()

    @model_validator(mode="before")
    @classmethod
    def _fedsgd_is_one_full_batch(cls, given: dict[str, Any]) -> dict[str, Any]:
        # It replaces the local work rather than refusing it, so one file serves every algorithm.
        if str(given.get("algorithm", {}).get("name")).lower() != "fedsgd":
            return given
        one_step = {"epochs": None, "steps": 1, "batch_size": "full"}
        return given | {"train": given.get("train", {}) | one_step}

    @model_validator(mode="after")
    def _whole_epochs_need_epochs(self) -> Self:
        if self.stragglers.share and self.stragglers.unit == "epoch" and self.train.steps:
            raise ValueError('stragglers.unit = "epoch" needs train.epochs, not train.steps.')
        return self

    def evaluates(self, round_number: int) -> bool:
        return round_number in (1, self.rounds) or round_number % self.eval.every == 0
