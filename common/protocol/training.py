"""The messages of a user's trip."""

import math
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fedpace.common.config import Compression, Config
from fedpace.common.model.identity import ModelId
from fedpace.common.protocol.messages import Content, ModelSpec, Padding, StepSpec
from fedpace.common.protocol.secure import FixedPoint, Masks
from fedpace.common.seeding import stream


class Throttle(Content):
    """A modelled device, for a node to imitate. The times are seconds."""

    step_rate: float
    latency: float
    download: float
    upload: float

    def link_seconds(self, uploads: bool) -> float:
        return 2 * self.latency + self.download + self.upload * uploads


class PooledSample(Content):
    """In place of one user's samples, so many drawn from all of these users'."""

    users: bytes
    """A bit for each of the node's users."""
    samples: PositiveInt


class TrainRequest(Content):
    model: ModelSpec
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
    pool: PooledSample | None = None
    fixed_point: FixedPoint | None = None
    masks: Masks | None = None

    @classmethod
    def of(cls, config: Config, model: ModelSpec, **rest: Any) -> Self:
        """With the config's optimiser, and no clock, pull or compression unless they are given."""
        train = config.train
        shared = {"model": model, "seed": config.seed, "validation": config.eval.validation}
        shared |= train.model_dump(include={"momentum", "weight_decay", "clip"})
        shared |= {"adam": train.optimizer == "adam", "compiled": train.optimizer == "compiled"}
        return cls.model_validate(shared | {"mu": 0, "deadline": None} | rest)

    @classmethod
    def trial(cls, recipe: StepSpec, padding: Padding) -> "TrainRequest":
        """One step of nobody's."""
        return cls(
            model=ModelSpec(id=ModelId(name="")),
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

    def recipe(self, correction: bool) -> StepSpec:
        return StepSpec(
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


class LossRequest(Content):
    """What the model loses on one user's training data."""

    model: ModelSpec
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


# BatchNorm divides by a batch's spread, which fewer samples than this do not show.
FEWEST_FOR_BATCHNORM = 4


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def examples_seen(steps: int, samples: int, batch_size: int) -> int:
    epochs, further_steps = divmod(steps, steps_per_epoch(samples, batch_size))
    return epochs * samples + further_steps * batch_size


def weight_of(weighting: str, steps: int, samples: int, batch_size: int) -> int:
    if weighting == "work":
        return examples_seen(steps, samples, batch_size)
    return samples if weighting == "samples" else 1


def steps_within(seconds: float, step_rate: float) -> int:
    # Nudged, since 0.29 * 100 is a little under 29.
    return math.floor(step_rate * seconds * (1 + 1e-12))


def padded_rows(batch_size: int | str, samples: int) -> int:
    """The config's batch size, or for a much smaller user the next power of two from 32."""
    enough = max(32, 1 << (samples - 1).bit_length())
    return enough if isinstance(batch_size, str) else min(batch_size, enough)
