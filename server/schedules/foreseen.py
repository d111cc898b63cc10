"""Asynchronous rounds whose order is known before anybody trains: from a fleet's virtual clock, or
from an earlier run's ledger."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.schedules.bench import Prefetcher
from fedpace.server.schedules.flights import HasRoom, PendingTrips
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.timing.base import TripResult, awaited
from fedpace.server.timing.fleet import FleetModel
from fedpace.server.timing.recorded import Recorded


class Foreseen(ABC):
    def __init__(self, federation: Federation, roster: NodeRegistry) -> None:
        self._federation, self._roster = federation, roster
        self._bench = Prefetcher(
            roster, sum(slot.hello.workers for slot in federation.population.slots)
        )

    def _flights(self, state: ServerState) -> PendingTrips:
        return PendingTrips(Round(self._federation, state, self._roster), self._due)

    def _land(self, flights: PendingTrips, due: list[PendingTrip]) -> None:
        for flight, returned in zip(due, self._bench.results(flights, due), strict=True):
            flights.land(flight, returned)

    @abstractmethod
    def _due(self, trip: TripResult) -> float: ...


class Virtual(Foreseen):
    """Without a fleet, every device is alike: a step takes one unit of a time that is not shown."""

    def train(self, state: ServerState) -> tuple[ServerState, Training]:
        flights, fleet = self._flights(state), self._federation.fleet
        room = partial(_on_free_hosts, flights, fleet) if fleet and fleet.has_hosts else None
        clock, due, kept, idle = state.clock, list[PendingTrip](), 0, 0.0
        while not flights.is_full(kept, len(due)):
            # All who end at one moment are taken in before anybody new sets out.
            if not flights.airborne or flights.airborne[0].due > clock:
                flights.refill(clock, room)
                if flights.free_places and fleet and fleet.trace:
                    opening = fleet.trace.next_opening(clock)
                    if not flights.airborne or opening < flights.airborne[0].due:
                        idle, clock = idle + (opening - clock) * (not flights.airborne), opening
                        continue
            due.append(flights.remove(flights.airborne[0]))
            clock, kept = max(clock, due[-1].due), kept + flights.will_count(due[-1])
        self._land(flights, due)
        if fleet:
            return flights.close(round(clock - state.clock, 6), round(idle, 6))
        after, training = flights.close(None)
        return replace(after, clock=clock), training

    def _due(self, trip: TripResult) -> float:
        if not self._federation.fleet:
            return trip.job.start + trip.job.steps_planned
        return round(trip.job.start + awaited(self._federation.config, trip), 6)


class Replayed(Foreseen):
    def train(self, state: ServerState) -> tuple[ServerState, Training]:
        flights, timing = self._flights(state), self._timing
        books, number, history = flights.now.books, state.round + 1, timing.history
        for row in history.begun[number]:
            flights.launch(row.user, row.start_seconds or 0, row.repeat)
        due = []
        while flights.airborne and history.ledger[int(flights.airborne[0].due)].round == number:
            due.append(flights.remove(flights.airborne[0]))
        self._land(flights, due)
        rows = [history.ledger[int(flight.due)] for flight in due]
        then, jobs = history.rounds[number], [entry.job for entry in books.entries]
        has_lost_time = state.round and not state.clock and history.rounds[1].fleet_seconds
        if (
            then.fleet_seconds is None
            or has_lost_time
            or (rows and not timing.same_sizes(jobs, rows))
        ):
            # Other bytes would have come in another order, which the ledger cannot tell.
            books.forget_times()
            return flights.close(None)
        return flights.close(then.fleet_seconds, then.selection_seconds or 0)

    @property
    def _timing(self) -> Recorded:
        assert isinstance(self._federation.timing, Recorded)
        return self._federation.timing

    def _due(self, trip: TripResult) -> float:
        return self._timing.history.places[trip.job.round, trip.job.user, trip.job.repeat]


def _on_free_hosts(flights: PendingTrips, fleet: FleetModel) -> HasRoom:
    taken = {fleet.devices[flight.user].host for flight in flights.airborne} - {None}
    return lambda user: fleet.devices[user].host not in taken
