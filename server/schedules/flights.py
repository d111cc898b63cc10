"""The trips under way during one asynchronous round. Each is a few numbers. The models that they
started from lie on disk, one for each round, for as long as somebody needs them."""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fedpace.common.model.weights import Weights, pack, unpack
from fedpace.server.rounds.inspection import Errand, Returned
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.timing.base import TOO_STALE, Allotment, TripPlan, TripResult, plan_jobs

MODELS, CORRECTIONS = "models", "corrections"
# A round ends with what it has after this many trips for each place in the buffer, beyond those
# that were under way.
TRIPS_A_PLACE = 20
HasRoom = Callable[[str], bool]


class PendingTrips:
    def __init__(self, now: Round, due: Callable[[TripResult], float]) -> None:
        """`due` says when a trip ends."""
        self.now, self._due = now, due
        self.airborne = list(now.state.flights)
        """The first to end first."""
        self._busy = {flight.user for flight in self.airborne}
        self._repeats = Counter[str]()

    def is_full(self, kept: int, ended: int) -> bool:
        train = self.now.config.train
        limit = TRIPS_A_PLACE * train.clients_per_round + (train.concurrency or 0)
        return kept >= train.clients_per_round or ended >= limit

    @property
    def free_places(self) -> int:
        return (self.now.config.train.concurrency or 0) - len(self.airborne)

    def refill(self, clock: float, room: Callable[[], HasRoom | None] | None) -> list[PendingTrip]:
        """Where users share nodes, the places are filled one at a time, and `room` tells whose
        node is free, unless nobody's is."""
        launched: list[PendingTrip] = []
        while self.free_places > 0 and (has_room := room() if room else _anybody):
            crowd = self.now.federation.crowd(self.now.number, clock, self._free(has_room))
            if not crowd.at_most(1):
                break
            users, start = self.now.choosing.choose(crowd, 1 if room else self.free_places, clock)
            launched += [self.launch(user, start) for user in users]
        return launched

    def _free(self, has_room: HasRoom) -> HasRoom:
        busy = self._busy
        return lambda user: user not in busy and has_room(user)

    def launch(self, user: str, start: float, repeat: int | None = None) -> PendingTrip:
        now, repeat = self.now, self._repeats[user] if repeat is None else repeat
        correction = now.merger.correction(user)
        size = now.merger.bytes_down(correction)
        flight = PendingTrip(0, user, now.number, repeat, start, True, now.merger.mu, size)
        trip = self._allotment(flight).expected
        flight = flight._replace(due=self._due(trip), counts=trip.counts(now.config))
        if flight.counts and correction is not None:
            now.shelves[CORRECTIONS][_label(flight)] = correction
        bisect.insort(self.airborne, flight)
        self._busy.add(user)
        self._repeats[user] += 1
        return flight

    def remove(self, flight: PendingTrip) -> PendingTrip:
        self.airborne.remove(flight)
        self._busy.discard(flight.user)
        return flight

    def will_count(self, flight: PendingTrip, rounds_on: int = 0) -> bool:
        return flight.counts and not self._is_too_stale(flight, rounds_on)

    def errand(self, flight: PendingTrip) -> Errand | None:
        """None for work that cannot count, or whose node is away."""
        now = self.now
        if not self.will_count(flight):
            return None
        allotment = self._allotment(flight)
        if now.unless_absent(allotment.expected).failure:
            return None
        correction = now.shelves[CORRECTIONS].get(_label(flight))
        return now.errand(allotment, self._model(flight.round), flight.mu, correction)

    def land(self, flight: PendingTrip, returned: Returned | None) -> bool:
        """Enter it, with what its node returned if it was asked. Says whether it counts."""
        now = self.now
        if returned is None:
            trip = self._allotment(flight).expected
            returned = Returned(now.unless_absent(trip) if self.will_count(flight) else trip)
        if returned.trip.counts(now.config) and self._is_too_stale(flight):
            returned = Returned(replace(returned.trip, failure=TOO_STALE))
        is_timed = now.federation.has_clock or now.federation.replayed
        return now.take(replace(returned, start_seconds=flight.start if is_timed else None))

    def close(self, seconds: float | None, idle: float = 0) -> tuple[ServerState, Training]:
        now, models = self.now, self.now.shelves[MODELS]
        needy = [flight for flight in self.airborne if self.will_count(flight, rounds_on=1)]
        rounds = {str(flight.round) for flight in needy}
        if str(now.number) in rounds:
            models[str(now.number)] = pack(now.state.weights)
        models.keep_only(rounds)
        if now.shelves[CORRECTIONS].rounds:
            now.shelves[CORRECTIONS].keep_only(set(map(_label, needy)))
        state, training = now.close(seconds, idle)
        if state.watch.stopped == "time":
            parts = {k: v for k, v in state.parts.items() if k not in (MODELS, CORRECTIONS)}
            return replace(state, flights=(), parts=parts), training
        return replace(state, flights=tuple(self.airborne)), training

    def _is_too_stale(self, flight: PendingTrip, rounds_on: int = 0) -> bool:
        cap = self.now.config.algorithm.max_staleness
        return self.now.number + rounds_on - flight.round > (math.inf if cap is None else cap)

    def _allotment(self, flight: PendingTrip) -> Allotment:
        return self.now.federation.timing.allot([self._job(flight)])[0]

    def _job(self, flight: PendingTrip) -> TripPlan:
        now = self.now
        (job,) = plan_jobs(now.config, flight.round, [flight.user], now.federation.population.sizes)
        down, up = flight.bytes_down, now.merger.bytes_up
        return replace(job, bytes_down=down, bytes_up=up, start=flight.start, repeat=flight.repeat)

    def _model(self, number: int) -> Weights:
        like = self.now.state.weights
        if number == self.now.number:
            return like
        packed = self.now.shelves[MODELS].get(str(number))
        assert packed is not None
        return unpack(packed, like)


def _anybody(user: str) -> bool:
    return True


def _label(flight: PendingTrip) -> str:
    return f"{flight.round} {flight.user}"
