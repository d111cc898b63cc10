"""Every candidate has the same chance."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config
from fedpace.server.draws import draw
from fedpace.server.selection.base import Selector
from fedpace.server.selection.candidates import CandidatePool


@dataclass
class Uniform(Selector):
    config: Config

    def select(self, candidates: list[str], count: int) -> list[str]:
        drawn = draw(self.config, "cohort", self.round, len(candidates), count, self.turn)
        return [candidates[index] for index in drawn]

    def _from_crowd(self, crowd: CandidatePool, count: int) -> list[str]:
        if crowd.by_trial and not crowd.is_everybody:
            return crowd.sample(self.rng, count)
        return self.select(crowd.listed, count)


@dataclass
class PowerOfChoice(Selector):
    config: Config

    def select(self, candidates: list[str], count: int) -> list[str]:
        sizes = np.array([self.sizes[user] for user in candidates])
        wanted = min(self._wanted(count), len(sizes))
        picks = self.rng.choice(len(sizes), wanted, False, sizes / sizes.sum())
        return self._worst([candidates[index] for index in picks], count)

    def _from_crowd(self, crowd: CandidatePool, count: int) -> list[str]:
        if not crowd.by_trial:
            return self.select(crowd.listed, count)
        return self._worst(crowd.sample(self.rng, self._wanted(count), self._totals), count)

    @cached_property
    def _totals(self) -> NDArray[np.int64]:
        return np.fromiter(self.sizes.values(), np.int64).cumsum()

    def _wanted(self, count: int) -> int:
        cohort = self.config.cohort
        return math.ceil((self.config.selection.candidates or 2 * cohort) * count / cohort)

    def _worst(self, drawn: list[str], count: int) -> list[str]:
        losses = self._losses_of(drawn) if len(drawn) > count else {}
        return sorted(drawn, key=lambda user: -losses.get(user, -math.inf))[:count]

    def _losses_of(self, users: list[str]) -> dict[str, float]:
        source, batch = self.config.selection.loss, self.config.train.batch_size
        if source != "last":
            return self.losses(users, batch if source == "batch" and batch != "full" else None)
        last = {user: self.seen[user].loss if user in self.seen else math.inf for user in users}
        return {user: loss for user, loss in last.items() if loss is not None}
