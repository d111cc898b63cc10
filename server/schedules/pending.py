"""An asynchronous round, whose trips may start in an earlier one.

A pending trip is a few numbers. The models that such trips started from lie on disk, one for each
round, for as long as any trip needs them.
"""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fedpace.common.model.weights import Weights, pack, unpack
from fedpace.server.ledger import RoundResult
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.rounds.round import Parts, Round, RoundTimes
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.trips import TOO_STALE, TripResult, plan_trips

MODELS, CORRECTIONS = "models", "corrections"
# A round ends with what it has after this many trips for each update that it wants, beyond those
# that were under way.
TRIPS_PER_UPDATE = 20


class BufferedRound(Round):
    """A round that ends when its buffer is full, with the trips that are under way meanwhile."""

    def __init__(
        self, parts: Parts, state: ServerState, due: Callable[[TripResult], float]
    ) -> None:
        """`due` says when an expected trip ends."""
        super().__init__(parts, state)
        self._due, self._repeats = due, Counter[str]()
        self.pending = list(state.pending)
        """The trips under way, the first to end first."""
        self.busy_users = {trip.user for trip in self.pending}

    @property
    def vacancies(self) -> int:
        """How many more trips train.concurrency allows."""
        return (self.config.train.concurrency or 0) - len(self.pending)

    def is_full(self, accepted: int, ended: int) -> bool:
        """Return whether the round ends, after so many trips were accepted and so many ended."""
        train = self.config.train
        limit = TRIPS_PER_UPDATE * train.clients_per_round + (train.concurrency or 0)
        return accepted >= train.clients_per_round or ended >= limit

    def candidates(self, clock: float, has_room: Callable[[str], bool]) -> CandidatePool:
        """Return the available users who are on no trip and whose node or host has room."""
        busy = self.busy_users
        return self.federation.candidates(
            self.number, clock, lambda u: u not in busy and has_room(u)
        )

    def start(self, user: str, clock: float, repeat: int | None = None) -> PendingTrip:
        """Start a trip from this round's model."""
        repeat = self._repeats[user] if repeat is None else repeat
        correction = self.pipeline.correction(user)
        (plan,) = self.planning.plans(self.number, [user], repeat)
        size, decided = (
            self.traffic(plan.width, correction)[0],
            (plan.steps_planned, plan.deadline, plan.width),
        )
        trip = PendingTrip(0, user, self.number, repeat, clock, True, self.mu, size, *decided)
        expected = self._expected(trip)
        trip = trip._replace(due=self._due(expected), accepted=expected.accepted)
        if trip.accepted and correction is not None:
            self.stores[CORRECTIONS][_label(trip)] = correction
        bisect.insort(self.pending, trip)
        self.busy_users.add(user)
        self._repeats[user] += 1
        return trip

    def remove(self, trip: PendingTrip) -> PendingTrip:
        """Take a trip that ends off the pending ones, and return it."""
        self.pending.remove(trip)
        self.busy_users.discard(trip.user)
        return trip

    def may_be_accepted(self, trip: PendingTrip, rounds_later: int = 0) -> bool:
        """Return whether a trip would be accepted if it ended then and its node did not fail."""
        return trip.accepted and not self._is_too_stale(trip, rounds_later)

    def request_for(self, trip: PendingTrip) -> tuple[TripResult, NodeRequest] | None:
        """Return how a trip is expected to go and its request, or None if it cannot be accepted or
        its node is away."""
        if not self.may_be_accepted(trip):
            return None
        if (expected := self.failed_if_absent(self._expected(trip))).failure:
            return None
        correction = self.stores[CORRECTIONS].get(_label(trip))
        return expected, self.request(expected, self._model(trip.round), trip.mu, correction)

    def end(self, trip: PendingTrip, result: TripResult | None) -> bool:
        """Enter a trip, with its result if it was sent. Return whether it is accepted."""
        if result is None:
            result = self._expected(trip)
            result = self.failed_if_absent(result) if self.may_be_accepted(trip) else result
        if result.accepted and self._is_too_stale(trip):
            result = replace(result, failure=TOO_STALE)
        self.add(replace(result, start_seconds=self.federation.timing.now(trip.start)))
        return result.accepted

    def finish(self, seconds: float | None, idle: float = 0) -> tuple[ServerState, RoundResult]:
        """Step, keep what the pending trips will need, and return the next state and the result."""
        needed = [trip for trip in self.pending if self.may_be_accepted(trip, rounds_later=1)]
        if str(self.number) in (rounds := {str(trip.round) for trip in needed}):
            self.stores[MODELS][str(self.number)] = pack(self.state.weights)
        self.stores[MODELS].keep_only(rounds)
        self.stores[CORRECTIONS].keep_only(set(map(_label, needed)))
        self.step(RoundTimes(seconds, idle))
        self.probe()
        state, result = self.record()
        if state.stopping.stopped == "time":
            parts = {k: v for k, v in state.parts.items() if k not in (MODELS, CORRECTIONS)}
            return replace(state, pending=(), parts=parts), result
        return replace(state, pending=tuple(self.pending)), result

    def _is_too_stale(self, trip: PendingTrip, rounds_later: int = 0) -> bool:
        cap = self.config.algorithm.max_staleness
        return self.number + rounds_later - trip.round > (math.inf if cap is None else cap)

    def _expected(self, trip: PendingTrip) -> TripResult:
        (plan,) = plan_trips(self.config, trip.round, [trip.user], self.federation.population.sizes)
        if trip.steps:
            plan = self.planning.decided(plan, trip.steps, trip.deadline, trip.width)
        down, up = trip.bytes_down, self.traffic(trip.width, None)[1]
        plan = replace(plan, bytes_down=down, bytes_up=up, start=trip.start, repeat=trip.repeat)
        return self.federation.timing.plan([plan])[0]

    def _model(self, round_number: int) -> Weights:
        if round_number == self.number:
            return self.state.weights
        packed = self.stores[MODELS].get(str(round_number))
        assert packed is not None
        return unpack(packed, self.state.weights)


def _label(trip: PendingTrip) -> str:
    return f"{trip.round} {trip.user}"
