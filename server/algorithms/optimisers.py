"""The server's optimisers, which treat the aggregate as a negative gradient."""

import numpy as np
from typing_extensions import override

from fedpace.common.model.weights import Vector
from fedpace.server.algorithms.base import AlgorithmPart


class ServerSGD(AlgorithmPart):
    """A learning rate on the server."""

    @override
    def step(self, change: Vector) -> Vector:
        return self.config.algorithm.server_lr * change


class ServerMomentum(AlgorithmPart):
    """Momentum on the server, as in FedAvgM: Hsu, Qi and Brown 2019, arXiv:1909.06335."""

    @override
    def step(self, change: Vector) -> Vector:
        settings = self.config.algorithm
        velocity: Vector = self.state.get("velocity", 0.0) * settings.beta1 + change
        _remember(self, "velocity", velocity, 0.0)
        return settings.server_lr * velocity


class AdaptiveServer(AlgorithmPart):
    """FedAdagrad, FedAdam and FedYogi: Reddi et al. 2021, arXiv:2003.00295, Algorithm 2, which
    has no bias correction."""

    @override
    def step(self, change: Vector) -> Vector:
        settings = self.config.algorithm
        beta1, beta2, tau = settings.beta1 or 0.0, settings.beta2 or 0.0, settings.tau or 0.0
        first = beta1 * self.state.get("first", 0.0) + (1 - beta1) * change
        second, square = self.state.get("second", tau**2), np.square(change)
        if settings.server == "adagrad":
            second = second + square
        elif settings.server == "adam":
            second = beta2 * second + (1 - beta2) * square
        else:
            second = second - (1 - beta2) * square * np.sign(second - square)
        _remember(self, "first", first, 0.0)
        _remember(self, "second", second, tau**2)
        return np.asarray(settings.server_lr * first / (np.sqrt(second) + tau))


def _remember(part: AlgorithmPart, key: str, value: Vector, initial: float) -> None:
    """Store a moment, but leave it as it was for the weights that nobody trained."""
    before = part.state.get(key, initial)
    part.state[key] = value if part.trained is None else np.where(part.trained, value, before)
