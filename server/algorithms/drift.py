"""Parts that counter unequal data and unequal amounts of local work."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fedpace.common.config.algorithm import MU_CEILING
from fedpace.common.model.weights import Vector
from fedpace.server.algorithms.base import AlgorithmPart, Work, effective_steps

MU_STEP, FALLS_BEFORE_LOWERING = 0.1, 5


class FedNova(AlgorithmPart):
    """Wang et al. 2020, arXiv:2007.07481: average the change for each step, so that a user who
    took more steps pulls no harder."""

    def contribution(self, work: Work, change: Vector) -> Vector:
        return change / work.effective_steps

    def step(self, change: Vector) -> Vector:
        steps, weights = list(map(self._steps, self.kept)), [work.weight for work in self.kept]
        return change * float(np.average(steps, weights=weights))

    def _steps(self, work: Work) -> float:
        """Without mu, as the authors' code has it."""
        return effective_steps(work.steps, self.lr, 0, self.config.train.momentum)


class FedNovaOfRules1(FedNova):
    def _steps(self, work: Work) -> float:
        return work.effective_steps


class Scaffold(AlgorithmPart):
    """Karimireddy et al. 2020, arXiv:1910.06378, with option II. A user's new control variate
    follows from its change, so the server works it out and the user need not send it."""

    def correction(self, user: str) -> Vector:
        own = self.user_state.get(user)
        return self._control() if own is None else self._control() - own

    def contribution(self, work: Work, change: Vector) -> Vector:
        shift = -self._control() - change / (self.lr * work.effective_steps)
        own = self.user_state.get(work.user)
        self.user_state[work.user] = shift if own is None else own + shift
        # The global variate stays the mean of everyone's, weighted as the objective is.
        uniform = self.config.algorithm.weighting == "uniform"
        share = 1 / len(self.sizes) if uniform else work.samples / self._samples
        self.state["shift"] = self.state.get("shift", 0.0) + share * shift
        return change

    def step(self, change: Vector) -> Vector:
        self.state["control"] = self._control() + self.state.pop("shift")
        return change

    @cached_property
    def _samples(self) -> int:
        return sum(self.sizes.values())

    def _control(self) -> Vector:
        return np.asarray(self.state.get("control", np.zeros_like(self.weights)))


class AdaptiveMu(AlgorithmPart):
    """Li et al. 2020, arXiv:1812.06127, section 5.3.2. The round gives `follow` its losses."""

    def mu(self, mu: float) -> float:
        return float(self.state.get("mu", mu))


class AdaptiveMuOfRules1(AdaptiveMu):
    def step(self, change: Vector) -> Vector:
        losses, weights = zip(*((work.loss, work.weight) for work in self.kept), strict=True)
        loss = float(np.average(losses, weights=weights))
        self.state = follow(self.state, self.config.algorithm.mu, loss)
        return change


def follow(state: Mapping[str, Any], first_mu: float, loss: float) -> dict[str, float]:
    """An adaptive mu's next state."""
    mu, before = float(state.get("mu", first_mu)), state.get("loss", math.nan)
    falls = state.get("falls", 0) + 1 if loss < before else 0
    if loss > before:
        mu += MU_STEP
    elif falls == FALLS_BEFORE_LOWERING:
        mu, falls = mu - MU_STEP, 0
    return {"mu": round(min(max(mu, 0.0), MU_CEILING), 10), "loss": loss, "falls": falls}
