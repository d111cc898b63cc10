"""The messages of a user's trip."""

from typing import Any, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from common.config import Compression, Config
from common.model.identity import ModelId
from common.protocol.content import Content
from common.protocol.models import ModelUse, Padding, Recipe
from common.protocol.secure import FixedPoint, Masks
from common.seeding import stream


class Throttle(Content):
    """A modelled device, for a node to imitate. The times are seconds."""

    step_rate: float
    latency: float
    download: float
    upload: float

    def link_seconds(self, uploads: bool) -> float:
        return 2 * self.latency + self.download + self.upload * uploads


class Pool(Content):
    """In place of one user's samples, so many drawn from all of these users'."""

    users: bytes
    """A bit for each of the node's users."""
    samples: PositiveInt


class TrainTask(Content):
    model: ModelUse
    seed: int
    round: int
    user: str
    validation: float
    steps: NonNegativeInt
    batch_size: PositiveInt
    lr: float
    mu: float
    deadline: float | None
    momentum: float = 0
    adam: bool = False
    compiled: bool = False
    class_weights: list[float] | None = None
    weight_decay: float = 0
    clip: float | None = None
    send_partial: bool = True
    throttle: Throttle | None = None
    compression: Compression = Compression()
    inexactness: bool = False
    padding: Padding = Padding()
    repeat: NonNegativeInt = 0
    """How often the user has set out from this round's model before."""
    loss_rms: bool = False
    pool: Pool | None = None
    fixed_point: FixedPoint | None = None
    masks: Masks | None = None

    @classmethod
    def of(cls, config: Config, model: ModelUse, **rest: Any) -> Self:
        """With the config's optimiser, and no clock, pull or compression unless they are given."""
        train = config.train
        shared = {"model": model, "seed": config.seed, "validation": config.eval.validation}
        shared |= train.model_dump(include={"momentum", "weight_decay", "clip"})
        shared |= {"adam": train.optimizer == "adam", "compiled": train.optimizer == "compiled"}
        return cls.model_validate(shared | {"mu": 0, "deadline": None} | rest)

    @classmethod
    def trial(cls, recipe: Recipe, padding: Padding) -> "TrainTask":
        """One step of nobody's."""
        return cls(
            model=ModelUse(id=ModelId(name="")),
            seed=0,
            round=0,
            user="",
            validation=0,
            steps=1,
            batch_size=8,
            lr=0.01,
            mu=0.1 * recipe.proximal,
            deadline=None,
            momentum=0.1 * recipe.momentum,
            adam=recipe.adam,
            compiled=recipe.compiled,
            weight_decay=0.1 * recipe.weight_decay,
            clip=1 if recipe.clip else None,
            padding=padding,
        )

    @property
    def is_timed(self) -> bool:
        return bool(self.deadline or self.throttle)

    def stream(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose, self.round, self.user, self.repeat)

    def recipe(self, correction: bool) -> Recipe:
        return Recipe(
            proximal=self.mu > 0,
            momentum=self.momentum > 0,
            weight_decay=self.weight_decay > 0,
            clip=self.clip is not None,
            correction=correction,
            adam=self.adam,
            compiled=self.compiled,
        )


class TrainResult(Content):
    steps: int
    loss: float
    seconds: float
    inexactness: float | None = None
    loss_rms: float | None = None
    """Of the model that the user was given, over the samples that it trained on."""
    measuring_seconds: float = 0


class LossTask(Content):
    """What the model loses on one user's training data."""

    model: ModelUse
    seed: int
    round: int
    user: str
    validation: float
    samples: PositiveInt
    """How many of them to draw."""
    steps: float
    """The steps of training that would take as long."""


class Loss(Content):
    mean: float
