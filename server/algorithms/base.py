"""The interface of a server part of an algorithm."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config
from fedpace.common.model.weights import Trainable, Vector, Weights
from fedpace.common.parts import Part
from fedpace.common.plugins import PluginType
from fedpace.server.storage.arrays import ArrayStore


@dataclass(frozen=True)
class Work:
    """The facts about one user's accepted update. They cannot be changed."""

    user: str
    """The user's id."""
    samples: int
    """The number of its training samples."""
    steps: int
    """The steps that it took."""
    effective_steps: float
    """How far its steps would carry a constant gradient, in units of the learning rate. Momentum
    makes that more than `steps`, and mu less."""
    weight: int
    """Its weight in the mean, before normalising."""
    loss: float
    """Its mean loss during those steps."""
    staleness: int = 0
    """The steps that the server took while the user trained."""
    width: float = 1
    """The width of its model. Its change is 0 for the weights that it did not have."""


class AlgorithmPart(Part):
    """A part of an algorithm that runs on the server.

    Override any of the hooks. They see the trainable weights as one float vector. A run resumes
    exactly if all that a part remembers between rounds is in `state` and `user_state`, which are
    checkpointed."""

    config: Config
    """The run's settings."""
    sizes: dict[str, int]
    """The number of training samples of every user who can be drawn."""
    state: dict[str, Any]
    """What the part remembers, as NumPy arrays and numbers. A list comes back as an array."""
    user_state: ArrayStore
    """An array for each user, kept on disk. Read it with `get(user)`, and write it with `[user] =
    array`."""
    round: int
    """The round, counting from 1."""
    lr: float
    """The users' learning rate in this round."""
    weights: Vector
    """The global model that this round started with. It is read-only."""
    kept: list[Work]
    """The updates that this round has accepted so far."""
    trained: NDArray[np.bool_] | None
    """In `step`, which weights any user has trained, or None if all. The others do not move."""
    _trainable: Trainable
    _mean_step: Vector

    @cached_property
    def options(self) -> Mapping[str, Any]:
        """The numbers and texts under algorithm.options."""
        return self.config.algorithm.options

    def mu(self, mu: float) -> float:
        """Return the strength of this round's proximal term, given the setting."""
        return mu

    def correction(self, user: str) -> Vector | None:
        """Return what the user adds to each of its gradients, or None."""
        return None

    def contribution(self, work: Work, change: Vector) -> Vector:
        """Return what enters the aggregate for one user's change to the weights. It is called for
        the largest user first, whatever order the replies came in, or on an asynchronous schedule
        in the order of arrival."""
        return change

    def step(self, change: Vector) -> Vector:
        """Return what to add to the global weights, given the aggregate."""
        return change

    def probes(self) -> list[str]:
        """Return the users to ask for the new model's training loss, after each step."""
        return []

    def observe(self, loss: float) -> None:
        """Receive the mean loss of the users in `probes`, weighted by their samples. It is called
        only if all of them answer, and in an asynchronous run on real nodes some rounds later."""

    def layers(self, vector: Vector) -> Weights:
        """Return views of a vector in the shapes of the model's trainable variables."""
        return self._trainable.split(vector)


CUSTOM_ALGORITHM = PluginType(
    "algorithm",
    AlgorithmPart,
    ("mu", "correction", "contribution", "step", "probes", "observe"),
    "algorithm.options",
)
