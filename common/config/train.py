"""The table [train]: a user's local work."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpace.common.config.sections import (
    BelowOne,
    Count,
    NonNegative,
    Option,
    Positive,
    Section,
    Share,
    with_defaults_of,
)
from fedpace.common.plugins import Plugin

SGD_LR, ADAM_LR = 0.1, 0.001
_RATES = {"adam": ADAM_LR, "compiled": None}
_DECAY = {"lr_decay": 0.1, "lr_decay_rounds": None}
SCHEDULES: dict[str, dict[str, Any]] = {
    "constant": {},
    "exponential": _DECAY,
    "step": _DECAY,
    "cosine": _DECAY,
}


class Train(Section):
    clients_per_round: Count = 10
    """Users drawn each round from those with training data, or all if they are fewer. On an
    asynchronous schedule it is the buffer, which for `fedasync` is 1 by default."""
    concurrency: Annotated[Count, Field(le=10**6)] | None = None
    """Users in training at once, on an asynchronous schedule. By default it is 20."""
    epochs: Count | None = None
    """Passes over a user's data."""
    steps: Count | None = None
    """In place of epochs, the same number of steps for every user."""
    batch_size: Count | Literal["full"] = 20
    """An epoch's last short batch is kept."""
    optimizer: Literal["sgd", "adam", "compiled"] = "sgd"
    """The users' optimiser. For a model of your own it is `compiled` by default, unless a rate or a
    momentum is set. That is the one that the model was compiled with, or `sgd` if it has none."""
    lr: Positive | None = SGD_LR
    """The users' learning rate. By default it is 0.001 for Adam, and a compiled optimiser's own."""
    lr_schedule: Literal["constant", "exponential", "step", "cosine"] = "constant"
    """How that rate changes from round to round."""
    lr_decay: Share | None = None
    """The share to which the schedule falls. By default it is 0.1."""
    lr_decay_rounds: Count | None = None
    """In how many rounds it does. By default it is `rounds`."""
    momentum: BelowOne = 0.0
    """Of SGD. It starts each round at zero."""
    weight_decay: NonNegative = 0.0
    """This much of each weight is added to its gradient, or under Adam taken off the weight."""
    clip: Positive | None = None
    """The largest norm of a batch's gradient."""
    class_weight: Literal["balanced"] | list[NonNegative] | list[tuple[str, NonNegative]] | None = (
        None
    )
    """What multiplies the training loss of each class: `balanced`, a weight for each in order as in
    `1,5`, or some by name as in `yes:5`."""
    objective: str | None = None
    """A local loss of your own, as `file.py:Class`."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for that objective."""
    device: Literal["cpu", "gpu"] = "cpu"
    """Where users train."""
    engine: Literal["tensorflow", "jax"] = "tensorflow"
    """What trains them."""
    lanes: Annotated[Count, Field(le=4096)] | None = None
    """How many users the JAX engine trains in one call. By default it is what suits the card."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = with_defaults_of(given, "train", "lr_schedule", SCHEDULES)
        if "steps" in given and "epochs" in given:
            raise ValueError("train.epochs and train.steps are both set. Keep one.")
        given = {"lr": _RATES.get(str(given.get("optimizer")), SGD_LR)} | given
        return given if "steps" in given else {"epochs": 1} | given

    @field_validator("class_weight", mode="before")
    @classmethod
    def _read_class_weights(cls, given: Any) -> Any:
        if given is None or str(given).strip().lower() == "balanced":
            return given and "balanced"
        items = given.items() if isinstance(given, dict) else given
        if isinstance(given, str):
            parts = (part.rpartition(":") for part in given.strip("[]{} ").split(","))
            items = [
                (name.strip(" '\""), weight) if mark else weight for name, mark, weight in parts
            ]
        try:
            found = [
                (str(item[0]), float(item[1])) if isinstance(item, list | tuple) else float(item)
                for item in items
            ]
            weights = [item[1] if isinstance(item, tuple) else item for item in found]
            if len(set(map(type, found))) == 1 and all(0 <= w < math.inf for w in weights):
                return found
        except (TypeError, ValueError, IndexError):
            pass
        raise ValueError(
            "should be balanced, a weight for each class as in 1,5, or some as in yes:5"
        )

    @model_validator(mode="after")
    def _nothing_goes_unused(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(
                f"train.momentum does nothing while train.optimizer is {self.optimizer}."
            )
        if self.objective and not Plugin.named(self.objective):
            raise ValueError("train.objective is a class of your own, written file.py:Class.")
        if self.options and not self.objective:
            raise ValueError("train.options do nothing without train.objective.")
        if self.lanes and self.engine != "jax":
            raise ValueError("train.lanes needs train.engine=jax.")
        return self

    def lr_in(self, round_number: int) -> float:
        assert self.lr, "the model settles it before any round"
        if not (self.lr_decay and self.lr_decay_rounds):
            return self.lr
        periods = (round_number - 1) / self.lr_decay_rounds
        if self.lr_schedule == "cosine":
            fallen = (1 - math.cos(math.pi * min(periods, 1))) / 2
            return self.lr * (1 - (1 - self.lr_decay) * fallen)
        return self.lr * math.pow(
            self.lr_decay, periods // 1 if self.lr_schedule == "step" else periods
        )
