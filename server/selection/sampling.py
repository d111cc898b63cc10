"""Selectors that sample users: uniformly, or by power of choice."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.seeding import draw
from fedpace.server.selection.base import PoolSelector
from fedpace.server.selection.candidates import CandidatePool


class Uniform(PoolSelector):
    """A selector that gives every candidate the same chance."""

    needs, reads_history = frozenset(), False

    @override
    def select(self, candidates: list[str], count: int) -> list[str]:
        drawn = draw(self.config.draw_seed, "cohort", self.round, len(candidates), count, self.turn)
        return [candidates[index] for index in drawn]

    @override
    def select_from(self, pool: CandidatePool, count: int) -> list[str]:
        if pool.rejection_sampling and not pool.is_everybody:
            return pool.sample(self.rng, count)
        return self.select(pool.listed, count)


class PowerOfChoice(PoolSelector):
    """A selector that draws candidates by size and takes those with the highest loss: Cho, Wang and
    Joshi 2020, arXiv:2010.01243."""

    @override
    def select(self, candidates: list[str], count: int) -> list[str]:
        sizes = np.array([self.sizes[user] for user in candidates])
        wanted = min(self._wanted(count), len(sizes))
        picks = self.rng.choice(len(sizes), wanted, False, sizes / sizes.sum())
        return self._worst([candidates[index] for index in picks], count)

    @override
    def select_from(self, pool: CandidatePool, count: int) -> list[str]:
        if not pool.rejection_sampling:
            return self.select(pool.listed, count)
        return self._worst(pool.sample(self.rng, self._wanted(count), self._totals), count)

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
