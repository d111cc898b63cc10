"""Oort: Lai et al. 2021, arXiv:2010.06081, with the constants of its authors' code. That code is
told every device's speed. Here an unseen user is taken to be as quick as the median seen one."""

import math
from collections.abc import Collection
from statistics import fmean, median

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.server.selection.base import PoolSelector
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import Seen
from fedpace.server.storage.tables import KEPT

CAP_QUANTILE, CUT_OFF, EXPLORED_PER_USER = 0.98, 0.7, 5
PACER_ROUNDS, PACER_STEP, FLAT, STEEP = 20, 0.05, 0.1, 5

# In a large population it considers a sample of this size, and all users that it has seen.
SAMPLED, SAMPLED_PER_USER = 200, 50
Floats = NDArray[np.float64]


class Oort(PoolSelector):
    """A selector that prefers users with a high loss, and penalises slow ones."""

    wants_loss_rms = True

    @override
    def select(self, candidates: list[str], count: int) -> list[str]:
        return self._select(candidates, count, self.sizes)

    @override
    def select_from(self, pool: CandidatePool, count: int) -> list[str]:
        if not pool.rejection_sampling:
            return self.select(pool.listed, count)
        sample = pool.sample(self.rng, max(SAMPLED, SAMPLED_PER_USER * count))
        known = [user for user in self.seen if user in pool]
        return self._select(sorted({*sample, *known}), count, sample)

    def _select(self, candidates: list[str], count: int, everybody: Collection[str]) -> list[str]:
        """Choose among the candidates. `everybody` may be a sample that stands for all users."""
        settings = self.config.selection
        known = [user for user in candidates if user in self.seen]
        unknown = [user for user in candidates if user not in self.seen]
        share = (settings.explore or 0) * (settings.explore_decay or 1) ** (self.round - 1)
        # Rounded at random, so that the share holds where users are chosen one at a time.
        exploring = math.floor(count * max(share, settings.explore_floor or 0) + self.rng.random())
        exploiting = min(len(known), count - min(exploring, len(unknown)))
        penalties = self._penalties(self._pace(), candidates, everybody)
        return self._exploit(known, exploiting, penalties) + self._explore(
            unknown, count - exploiting, penalties
        )

    def scores(self, users: list[str]) -> Floats:
        """Return users' scores before the penalty for slowness. A user with no accepted trip has
        the mean utility."""
        given = [_utility(self.seen[user]) for user in users]
        usual = fmean([value for value in given if value is not None] or [0])
        utilities = np.array([usual if value is None else value for value in given])
        capped = np.minimum(utilities, np.quantile(utilities, CAP_QUANTILE, method="higher"))
        scaled = (capped - capped.min()) / (np.ptp(capped) or 1)
        last = np.array([self.seen[user].round for user in users])
        return np.asarray(scaled + np.sqrt(0.1 * math.log(self.round) / last))

    def _exploit(self, users: list[str], count: int, penalties: dict[str, float]) -> list[str]:
        if not count:
            return []
        scores = self.scores(users) * [penalties.get(user, 1) for user in users]
        edge = np.sort(scores)[-count]
        return self._draw(users, scores, np.flatnonzero(scores >= CUT_OFF * edge), count)

    def _explore(self, users: list[str], count: int, penalties: dict[str, float]) -> list[str]:
        if not count:
            return []
        scores = np.array([self._used(user) * penalties.get(user, 1) for user in users], float)
        # Shuffled, or users of one size would be explored in the order of their names.
        order = self.rng.permutation(len(users))
        best = order[np.argsort(-scores[order], kind="stable")[: EXPLORED_PER_USER * count]]
        return self._draw(users, scores, best, count)

    def _used(self, user: str) -> int:
        """Return the user's samples, up to as many as it would train on."""
        train, size = self.config.train, self.sizes[user]
        is_capped = train.steps and train.batch_size != "full"
        return min(size, int(train.steps or 0) * int(train.batch_size)) if is_capped else size

    def _draw(
        self, users: list[str], scores: Floats, indices: NDArray[np.intp], n: int
    ) -> list[str]:
        weights = np.maximum(scores[indices], 1e-100)
        return [
            users[index] for index in self.rng.choice(indices, n, False, weights / weights.sum())
        ]

    def _penalties(
        self, pace: float, candidates: list[str], everybody: Collection[str]
    ) -> dict[str, float]:
        """Return a factor for each user who takes longer than the quickest share `pace` of all
        do."""
        timed = {user: seen.seconds for user, seen in self.seen.items() if seen.seconds}
        if not timed or pace >= 1:
            return {}
        users = {*candidates, *everybody, *timed}
        work = dict.fromkeys(users, 1) if self.config.train.steps else self.sizes
        usual = median(seconds / work[user] for user, seconds in timed.items())
        durations = {user: timed.get(user) or usual * work[user] for user in users}
        preferred = sorted(map(durations.__getitem__, everybody))[int(pace * len(everybody))]
        power = self.config.selection.penalty or 0
        return {user: (preferred / d) ** power for user, d in durations.items() if d > preferred}

    def _pace(self) -> float:
        """Return the pace, which admits slower users once the utility of repeated ones has
        flattened."""
        state = self.state
        state.setdefault("pace", self.config.selection.pace)
        if not self.turn:
            again = (s for s in self.seen.values() if s.round == self.round - 1 and s.trips > 1)
            gained = [_utility(seen) or 0 for seen in again if seen.status in KEPT]
            state["recent"] = state.get("recent", 0) + fmean(gained or [0])
        if (period := (self.round - 1) // PACER_ROUNDS) > state.get("period", 0):
            before, recent = state.get("before", 0), state["recent"]
            if before and abs(recent - before) <= FLAT * before:
                state["pace"] = min(1, round(state["pace"] + PACER_STEP, 9))
            elif before and abs(recent - before) >= STEEP * before:
                state["pace"] = max(min(PACER_STEP, state["pace"]), state["pace"] - PACER_STEP)
            state.update(period=period, before=recent, recent=0)
        return float(state["pace"])


def _utility(seen: Seen) -> float | None:
    return None if seen.loss_rms is None else seen.samples * seen.loss_rms
