"""Asynchronous rounds on real nodes, which take work in the order in which it really comes."""

import time
from collections import Counter
from functools import partial

from fedpace.common.protocol.messages import RpcFailure
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.inspection import Errand
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.schedules.flights import HasRoom, PendingTrips
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.timing.base import TripResult, awaited

# Looking for nodes that come and go may wait a moment, which the others should seldom pay for.
LOOK_SECONDS = 0.5


class Live:
    """A user is asked only when its node is free. Otherwise every place would soon be in the queue
    of the slowest node, and the others would stand idle."""

    def __init__(self, federation: Federation, roster: NodeRegistry, clock: float) -> None:
        self._federation, self._roster = federation, roster
        self._origin, self._next_look = time.monotonic() - clock, 0.0
        self._sent: dict[int, tuple[PendingTrip, Errand]] = {}

    def train(self, state: ServerState) -> tuple[ServerState, Training]:
        flights, post = (
            PendingTrips(Round(self._federation, state, self._roster), self._due),
            self._roster.post,
        )
        # After a resume, the work that was under way is done again.
        asked = {flight for flight, _ in self._sent.values()}
        self._send(flights, [flight for flight in flights.airborne if flight not in asked])
        kept = ended = 0
        while not flights.is_full(kept, ended):
            if (counts := self._take_one(flights)) is not None:
                kept, ended = kept + counts, ended + 1
                continue
            if time.monotonic() >= self._next_look:
                self._roster.wait_for_anyone()
                self._next_look = time.monotonic() + LOOK_SECONDS
            self._send(flights, flights.refill(self._clock(), partial(self._with_room, flights)))
            post.wait()
        return flights.close(round(self._clock() - state.clock, 6))

    def _take_one(self, flights: PendingTrips) -> bool | None:
        """Whether the next trip to have ended counts, or None if all are still under way."""
        replies = self._roster.post.replies
        for receipt in filter(self._sent.__contains__, replies):
            (flight, errand), reply = self._sent.pop(receipt), replies.pop(receipt)
            if isinstance(reply.body, RpcFailure):
                self._next_look = 0
            return flights.land(flights.remove(flight), flights.now.inspector.judge(errand, reply))
        asked = {flight for flight, _ in self._sent.values()}
        for flight in flights.airborne:
            if flight not in asked and flight.due <= self._clock():
                # Its node may be back since it was found away.
                if flights.errand(flight):
                    self._send(flights, [flight])
                    return None
                return flights.land(flights.remove(flight), None)
        return None

    def _send(self, flights: PendingTrips, launched: list[PendingTrip]) -> None:
        for flight in launched:
            if errand := flights.errand(flight):
                self._sent[self._roster.send(errand.request, errand.patience)] = flight, errand

    def _with_room(self, flights: PendingTrips) -> HasRoom | None:
        population = self._federation.population
        load = Counter(population.slot_of[flight.user].name for flight in flights.airborne)
        free = {
            slot.name
            for slot in population.slots
            if load[slot.name] < slot.hello.workers and not self._roster.absence(slot)
        }
        return (lambda user: population.slot_of[user].name in free) if free else None

    def _due(self, trip: TripResult) -> float:
        """Known only for a modelled device that drops out, which no node need imitate."""
        return trip.job.start + (awaited(self._federation.config, trip) if trip.failure else 0)

    def _clock(self) -> float:
        return round(time.monotonic() - self._origin, 6)
