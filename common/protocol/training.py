"""The messages of a user's trip, and the counting on which server and nodes must agree."""

import math
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedpace.common.config import Compression, Config
from fedpace.common.model.identity import ModelId
from fedpace.common.protocol.messages import Content, ModelSpec, Padding, StepSpec, StoredState
from fedpace.common.protocol.secure import FixedPoint, Masks
from fedpace.common.seeding import stream

# The name of SCAFFOLD's control variate in a user's state.
VARIATE = "variate"


class Throttle(Content):
    """A modelled device for a node to imitate. The times are in seconds."""

    step_rate: float
    latency: float
    download: float
    upload: float

    def link_seconds(self, uploads: bool) -> float:
        """Return the time on the link, with or without an upload."""
        return 2 * self.latency + self.download + self.upload * uploads


class PooledSample(Content):
    """Samples drawn from many users' data, in place of one user's."""

    users: bytes
    """A bit for each of the node's users."""
    samples: PositiveInt


class DpSgd(Content):
    """The terms on which a site trains with DP-SGD."""

    clip: PositiveFloat
    noise_multiplier: NonNegativeFloat
    is_secret: bool = True
    epsilon: float | None = None
    delta: float = 0
    step_limit: PositiveInt | None = None
    """The most steps in the whole run that stay within that epsilon."""
    steps_before: NonNegativeInt = 0
    """The steps that the server knows the site to have spent."""


class Fault(Content):
    """How a user is to misbehave, in an experiment on robustness."""

    flips_labels: bool = False
    factor: float | None = None


class TrainRequest(Content):
    """The request that one user train for some steps."""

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
    """How many trips the user has already started from this round's model."""
    loss_rms: bool = False
    pool: PooledSample | None = None
    fixed_point: FixedPoint | None = None
    masks: Masks | None = None
    dp_sgd: DpSgd | None = None
    stored: StoredState | None = None
    step_cost: PositiveFloat = 1
    """The time of a step as a share of the full model's, for a node whose speed is limited."""
    channels: list[list[NonNegativeInt]] | None = None
    """Where a sub-model lies in the full one, which error feedback must know."""
    keeps_previous: bool = False
    fault: Fault | None = None

    @classmethod
    def of(cls, config: Config, model: ModelSpec, **rest: Any) -> Self:
        """Return a request with the config's optimiser. It has no deadline, proximal term or
        compression unless they are given."""
        train = config.train
        shared = {"model": model, "seed": config.seed, "validation": config.eval.validation}
        shared |= train.model_dump(include={"momentum", "weight_decay", "clip"})
        shared |= {"adam": train.optimizer == "adam", "compiled": train.optimizer == "compiled"}
        return cls.model_validate(shared | {"mu": 0, "deadline": None} | rest)

    @classmethod
    def trial(cls, step_spec: StepSpec, padding: Padding) -> "TrainRequest":
        """Return a request for one step by no user, with which an engine is tried."""
        return cls(
            model=ModelSpec(id=ModelId(name="")),
            seed=0,
            round=0,
            user="",
            validation=0,
            steps=1,
            batch_size=8,
            lr=0.01,
            mu=0.1 * step_spec.proximal,
            deadline=None,
            momentum=0.1 * step_spec.momentum,
            adam=step_spec.adam,
            compiled=step_spec.compiled,
            weight_decay=0.1 * step_spec.weight_decay,
            clip=1 if step_spec.clip else None,
            padding=padding,
        )

    @property
    def is_timed(self) -> bool:
        """Whether the node must keep a deadline or imitate a device."""
        return bool(self.deadline or self.throttle)

    def stream(self, purpose: str) -> np.random.Generator:
        """Return this trip's random stream for a purpose."""
        return stream(self.seed, purpose, self.round, self.user, self.repeat)

    def effective_steps(self, steps: int) -> float:
        """Return how far so many of its steps would carry a constant gradient."""
        mu = 0 if self.adam or self.compiled else self.mu
        return effective_steps(steps, self.lr, mu, self.momentum)

    def step_spec(self, correction: bool) -> StepSpec:
        """Return the terms that this trip's steps have."""
        return StepSpec(
            proximal=self.mu > 0,
            momentum=self.momentum > 0,
            weight_decay=self.weight_decay > 0,
            clip=self.clip is not None,
            correction=correction,
            adam=self.adam,
            compiled=self.compiled,
            private=bool(self.dp_sgd),
        )


class TrainResult(Content):
    """What a node reports of a user's training."""

    steps: int
    loss: float
    seconds: float
    inexactness: float | None = None
    loss_rms: float | None = None
    """The root mean square of the given model's losses, over the samples that it trained on."""
    measuring_seconds: float = 0
    steps_spent: NonNegativeInt = 0
    """Under DP-SGD, the steps in the site's own account, this trip's included."""
    state_version: NonNegativeInt | None = None
    """The version under which a real node has stored the user's new state."""
    lost_state: Literal["refused", "reset"] | None = None
    """What the node did, if it no longer had the state that the request named."""


class LossRequest(Content):
    """The request for the model's loss on one user's training data."""

    model: ModelSpec
    seed: int
    round: int
    user: str
    validation: float
    samples: PositiveInt
    """How many of the user's samples to draw."""
    steps: float
    """The steps of training that would take as long."""
    stored: StoredState | None = None


class Loss(Content):
    """The response to a `LossRequest`."""

    mean: float


# BatchNorm divides by a batch's spread, which fewer samples than this do not show.
FEWEST_FOR_BATCHNORM = 4


def steps_per_epoch(samples: int, batch_size: int) -> int:
    """Return the batches in one pass, a short last one included."""
    return -(-samples // batch_size)


def examples_seen(steps: int, samples: int, batch_size: int) -> int:
    """Return the samples that so many steps process, counting repeats."""
    epochs, further_steps = divmod(steps, steps_per_epoch(samples, batch_size))
    return epochs * samples + further_steps * batch_size


def weight_of(weighting: str, steps: int, samples: int, batch_size: int) -> int:
    """Return a user's weight in the mean, by algorithm.weighting."""
    if weighting == "work":
        return examples_seen(steps, samples, batch_size)
    return samples if weighting == "samples" else 1


def steps_within(seconds: float, step_rate: float) -> int:
    """Return the whole steps that fit into that time."""
    # Nudged, since 0.29 * 100 is a little under 29.
    return math.floor(step_rate * seconds * (1 + 1e-12))


def padded_rows(batch_size: int | str, samples: int) -> int:
    """Return the config's batch size, or for a much smaller user the next power of two from 32."""
    enough = max(32, 1 << (samples - 1).bit_length())
    return enough if isinstance(batch_size, str) else min(batch_size, enough)


@lru_cache(maxsize=1024)
def effective_steps(steps: int, lr: float, mu: float, momentum: float) -> float:
    """Return how far those steps would carry a constant gradient, in units of the learning rate."""
    # One local step on (velocity, distance, gradient).
    proximal = lr * mu
    step = np.array([[momentum, -proximal, 1], [momentum, 1 - proximal, 1], [0, 0, 1]])
    return float(np.linalg.matrix_power(step, steps)[1, 2])
