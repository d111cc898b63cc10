"""The table [train]: how each user trains."""

import math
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
    with_defaults_of,
)
from fedpace.common.plugins import Plugin

SGD_LR, ADAM_LR = 0.1, 0.001
# The usual rates would undo what a pretrained model has learnt.
TUNING_LR = {"sgd": 0.05, "adam": 0.00005}
# The keys that name a custom class, each with the key of its options.
CUSTOM_CODE = {"objective": "options", "part": "part_options", "planner": "planner_options"}
_RATES = {"adam": ADAM_LR, "compiled": None}
_DECAY = {"lr_decay": 0.1, "lr_decay_rounds": None}
SCHEDULES: dict[str, dict[str, Any]] = {
    "constant": {},
    "exponential": _DECAY,
    "step": _DECAY,
    "cosine": _DECAY,
}


class Train(Section):
    """The settings of local training."""

    clients_per_round: Count = 10
    """The number of users drawn each round, or all users with training data if they are fewer. On
    an asynchronous schedule it is the size of the buffer, which for `fedasync` is 1 by default."""
    concurrency: Annotated[Count, Field(le=10**6)] | None = None
    """The number of users that train at once on an asynchronous schedule. By default it is 20."""
    epochs: Count | None = None
    """The number of passes over a user's data."""
    steps: Count | None = None
    """The same number of steps for every user, in place of epochs."""
    batch_size: Count | Literal["full"] = 20
    """The samples in a batch, or `full`. An epoch's last batch may be shorter."""
    optimizer: Literal["sgd", "adam", "compiled"] = "sgd"
    """The users' optimiser. `compiled` is the one that the model was compiled with, or `sgd` if it
    has none. That is the default for a custom model, unless a rate or a momentum is set."""
    lr: Positive | None = SGD_LR
    """The users' learning rate. By default it is 0.001 for Adam, and a compiled optimiser's own.
    With `model.tune=all` it is 0.05, or 0.00005 for Adam."""
    lr_schedule: Literal["constant", "exponential", "step", "cosine"] = "constant"
    """How that rate changes from round to round."""
    lr_decay: Share | None = None
    """The share of the rate to which the schedule falls. By default it is 0.1."""
    lr_decay_rounds: Count | None = None
    """The number of rounds that the fall takes. By default it is `rounds`."""
    momentum: BelowOne = 0.0
    """The momentum of SGD. The velocity starts each round at zero."""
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
    """A custom local loss, as `file.py:Class`."""
    options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for that objective."""
    part: str | None = None
    """A custom client part, as `file.py:Class`, which runs on the node around training."""
    part_options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for that part."""
    planner: str | None = None
    """A custom planner, as `file.py:Class`, which sets each trip's steps, deadline or width."""
    planner_options: dict[str, Option] = Field(default_factory=dict)
    """A number or a text for that planner."""
    device: Literal["cpu", "gpu"] = "cpu"
    """The device on which users train."""
    engine: Literal["tensorflow", "jax"] = "tensorflow"
    """The library that trains them."""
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
                f"train.momentum does nothing while train.optimizer is {self.optimizer}. "
                "Remove it, or use sgd."
            )
        for key, options in CUSTOM_CODE.items():
            if (name := getattr(self, key)) and not Plugin.named(name):
                raise ValueError(f"train.{key} = {name} names no class. Write it as file.py:Class.")
            if getattr(self, options) and not name:
                raise ValueError(
                    f"train.{options} do nothing without train.{key}. Set that, or remove them. An "
                    "objective reads train.options, and a client part train.part_options."
                )
        if self.lanes and self.engine != "jax":
            raise ValueError("train.lanes needs train.engine=jax. Set that, or remove train.lanes.")
        return self

    def lr_in(self, round_number: int) -> float:
        """Return the users' learning rate in that round."""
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
