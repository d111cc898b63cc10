"""The cohorts on which a privacy guarantee rests."""

from dataclasses import replace

import numpy as np
from typing_extensions import override

from fedpace.common.data.user_lists import among, index_of
from fedpace.server.federation import Federation
from fedpace.server.privacy.noisy_sum import random_source
from fedpace.server.rounds.selection import SelectionContext
from fedpace.server.selection.base import Selector
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import PartState, Seen, ServerState
from fedpace.server.trips import TripResult

PART_NAME = "recent-trips"


class PoissonSelection(SelectionContext):
    """Lets each user join a round independently, so a cohort may have any size, or be empty."""

    @override
    def cohort(self) -> tuple[list[str], float]:
        config, users = self._federation.config, self._federation.population.trainable
        draws = random_source(config, "cohort", self._round).random(len(users))
        return among(users, draws < config.train.clients_per_round / len(users)), 0


class SeparatedSelection(SelectionContext):
    """Chooses among the available users whose last trip is long enough ago. Every trip counts,
    so that no update can decide who is asked later."""

    def __init__(
        self, separation: int, federation: Federation, selector: Selector, state: ServerState
    ) -> None:
        super().__init__(federation, selector, state)
        self._users = federation.population.trainable
        stored = state.parts.get(PART_NAME)
        # A row for each trip that still counts: the user's index, and the round.
        trips = stored.arrays["trips"] if stored else np.empty((0, 2), np.int64)
        self._recent = trips[trips[:, 1] > self._round - separation]
        self._resting = {self._users[index] for index in self._recent[:, 0]}

    @override
    def cohort(self) -> tuple[list[str], float]:
        pool, clock = self._fullest_pool()
        users = (
            self.choose(pool, self._federation.config.cohort, clock)[0] if pool.at_most(1) else []
        )
        return users, round(clock - self._state.clock, 6)

    @override
    def record(
        self, trips: list[TripResult], waited: float
    ) -> tuple[dict[str, PartState], dict[str, Seen]]:
        parts, seen = super().record(trips, waited)
        new = [(index_of(self._users, t.plan.user), self._round) for t in trips]
        rows = np.concatenate([self._recent, np.array(new, np.int64).reshape(-1, 2)])
        return parts | {PART_NAME: PartState({"trips": rows}, {})}, seen

    def _fullest_pool(self) -> tuple[CandidatePool, float]:
        """Wait for a whole cohort, since a thin one gets as much noise. If one period of the trace
        brings none, take the first moment that had the most users."""
        federation, clock = self._federation, self._state.clock
        trace, wanted = federation.fleet and federation.fleet.trace, federation.config.cohort
        best, most = None, -1
        while True:
            pool = replace(
                federation.candidates(self._round, clock), is_free=lambda u: u not in self._resting
            )
            if (count := pool.at_most(wanted)) > most:
                best, most = (pool, clock), count
            if not trace or most == min(wanted, len(self._users) - len(self._resting)):
                break
            if (clock := trace.next_opening(clock)) >= self._state.clock + trace.period:
                break
        assert best
        return best
