"""What a part of an algorithm may do, and what it is given."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpace.common.config import Config
from fedpace.common.model.weights import Trainable, Vector, Weights
from fedpace.common.plugins import PluginType
from fedpace.server.storage.arrays import UserStates


@dataclass(frozen=True)
class Work:
    """One user's kept work in a round."""

    user: str
    """Its id."""
    samples: int
    """Its training samples."""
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
    """The steps that the server took while the user worked."""


class AlgorithmPart:
    """Override any of the hooks. They see the trainable weights as one float vector.

    A run resumes exactly if all that a part remembers between rounds is in `state` and
    `user_state`, which are checkpointed.
    """

    config: Config
    """The run's settings."""
    sizes: dict[str, int]
    """Training samples, for every user that can be drawn."""
    state: dict[str, Any]
    """NumPy arrays and numbers."""
    user_state: UserStates
    """An array for each user, kept on disk: `get(user)`, and `[user] = array`."""
    round: int
    """Counting from 1."""
    lr: float
    """The clients' rate in this round."""
    weights: Vector
    """The global model that this round began with. Read-only."""
    kept: list[Work]
    """This round's, so far."""
    _trainable: Trainable

    def mu(self, mu: float) -> float:
        """This round's proximal strength, given the setting."""
        return mu

    def correction(self, user: str) -> Vector | None:
        """What the user adds to each of its gradients."""
        return None

    def contribution(self, work: Work, change: Vector) -> Vector:
        """What enters the aggregate for a user's change to the weights. Called largest user
        first, whatever order the replies came in, or asynchronously in the order of arrival."""
        return change

    def step(self, change: Vector) -> Vector:
        """What to add to the global weights, given the aggregate."""
        return change

    def layers(self, vector: Vector) -> Weights:
        """Views of a vector in the shapes of the model's trainable variables."""
        return self._trainable.split(vector)


CUSTOM_ALGORITHM = PluginType(
    "algorithm", AlgorithmPart, ("mu", "correction", "contribution", "step"), "algorithm.options"
)


def effective_steps(steps: int, lr: float, mu: float, momentum: float) -> float:
    # One local step on (velocity, distance, gradient).
    pull = lr * mu
    step = np.array([[momentum, -pull, 1], [momentum, 1 - pull, 1], [0, 0, 1]])
    return float(np.linalg.matrix_power(step, steps)[1, 2])
