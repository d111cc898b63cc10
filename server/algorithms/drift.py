"""Parts that counter unequal data and unequal amounts of local work."""

import math
from functools import cached_property

import numpy as np
from typing_extensions import override

from fedpace.common.config.algorithm import MU_CEILING
from fedpace.common.model.weights import Vector
from fedpace.common.parts import Need
from fedpace.common.protocol.training import effective_steps
from fedpace.common.seeding import stream
from fedpace.server.algorithms.base import AlgorithmPart, Work

MU_STEP, FALLS_BEFORE_LOWERING = 0.1, 5
# As many as the FedProx paper's Synthetic has, on which it tries an adaptive mu.
PROBED_USERS = 30


class FedNova(AlgorithmPart):
    """FedNova, which averages the delta per step, so that a user who took more steps pulls no
    harder: Wang et al. 2020, arXiv:2007.07481."""

    needs = frozenset({Need.DELTAS, Need.PLAIN_SGD})

    @override
    def contribution(self, work: Work, change: Vector) -> Vector:
        return change / work.effective_steps

    @override
    def step(self, change: Vector) -> Vector:
        steps, weights = list(map(self._steps, self.kept)), [work.weight for work in self.kept]
        return change * float(np.average(steps, weights=weights))

    def _steps(self, work: Work) -> float:
        """Return the effective steps without mu, as the authors' code has it."""
        return effective_steps(work.steps, self.lr, 0, self.config.train.momentum)


class Scaffold(AlgorithmPart):
    """SCAFFOLD's control variates, with option II: Karimireddy et al. 2020, arXiv:1910.06378. A
    user's new variate follows from its delta, so the server works it out and the user need not send
    it."""

    needs = frozenset({Need.SYNCHRONOUS_ROUNDS, Need.PLAIN_SGD, Need.WHOLE_MODEL})

    @override
    def correction(self, user: str) -> Vector:
        variate = self.user_state.get(user)
        return self._control() if variate is None else self._control() - variate

    @override
    def contribution(self, work: Work, change: Vector) -> Vector:
        shift = -self._control() - change / (self.lr * work.effective_steps)
        variate = self.user_state.get(work.user)
        self.user_state[work.user] = shift if variate is None else variate + shift
        self.state["shift"] = self.state.get("shift", 0.0) + self._share(work) * shift
        return change

    @override
    def step(self, change: Vector) -> Vector:
        self.state["control"] = self._control() + self.state.pop("shift")
        return change

    def _share(self, work: Work) -> float:
        """The global variate stays the mean of everyone's, weighted as the objective is."""
        is_uniform = self.config.algorithm.weighting == "uniform"
        return 1 / len(self.sizes) if is_uniform else work.samples / self._samples

    @cached_property
    def _samples(self) -> int:
        return sum(self.sizes.values())

    def _control(self) -> Vector:
        return np.asarray(self.state.get("control", np.zeros_like(self.weights)))


class SecureScaffold(Scaffold):
    """SCAFFOLD under secure aggregation. Each user keeps its own variate and subtracts it from the
    global one, and the server learns only how the cohort's variates moved on average."""

    needs = Scaffold.needs | {Need.CLIENT_STATE}

    @override
    def correction(self, user: str) -> Vector:
        return self._control()

    @override
    def step(self, change: Vector) -> Vector:
        shift = -self._control() - self._mean_step / self.lr
        self.state["shift"] = (sum(map(self._share, self.kept)) * shift).astype(np.float32)
        return super().step(change)


class AdaptiveMu(AlgorithmPart):
    """A mu that follows the training loss: Li et al. 2020, arXiv:1812.06127, section 5.3.2."""

    needs = frozenset({Need.WHOLE_MODEL})

    @override
    def mu(self, mu: float) -> float:
        return float(self.state.get("mu", mu))

    @override
    def probes(self) -> list[str]:
        return self._users

    @override
    def observe(self, loss: float) -> None:
        mu, before = self.mu(self.config.algorithm.mu), self.state.get("loss", math.nan)
        falls = self.state.get("falls", 0) + 1 if loss < before else 0
        if loss > before:
            mu += MU_STEP
        elif falls == FALLS_BEFORE_LOWERING:
            mu, falls = mu - MU_STEP, 0
        self.state = {"mu": round(min(max(mu, 0.0), MU_CEILING), 10), "loss": loss, "falls": falls}

    @cached_property
    def _users(self) -> list[str]:
        """Always the same users, since a cohort's loss would rise and fall with who is in it."""
        users, rng = list(self.sizes), stream(self.config.seed, "loss panel")
        indices = rng.choice(len(users), min(len(users), PROBED_USERS), replace=False)
        return [users[index] for index in sorted(indices)]
