"""Asynchronous rounds whose order of arrivals is known before anybody trains."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice

from typing_extensions import override

from fedpace.common.config import Device
from fedpace.server.ledger import RoundResult
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.population import ByUser
from fedpace.server.schedules.base import Schedule
from fedpace.server.schedules.pending import BufferedRound
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.trips import TripResult

# Trips that are sent ahead for each worker. Each holds a model, and users differ in size.
AHEAD = 3


class Prefetcher:
    """Trains trips ahead of the clock. A result is a function of its request, so those that are
    due soon start at once, and every core is busy even if a step takes only one user."""

    def __init__(self, nodes: NodeRegistry, workers: int) -> None:
        self._nodes, self._window, self._round = nodes, AHEAD * workers, 0
        self._sent: dict[tuple[int, str, int], tuple[TripResult, NodeRequest, int]] = {}

    def end(self, round_: BufferedRound, due: list[PendingTrip]) -> None:
        """Train the trips that end in this round, and enter them in that order."""
        if round_.number <= self._round:
            self._cancel(list(self._sent))
        self._round = round_.number
        later = round_.pending if round_.number < round_.config.rounds else []
        for index, trip in enumerate(due):
            if round_.may_be_accepted(trip):
                self._send(round_, chain(islice(due, index, None), later))
            elif trip.key in self._sent:
                self._cancel([trip.key])
            round_.end(trip, self._result(round_, trip) if trip.key in self._sent else None)

    def _result(self, round_: BufferedRound, trip: PendingTrip) -> TripResult:
        expected, request, call_id = self._sent.pop(trip.key)
        return round_.validate_one(
            expected, request, *self._nodes.dispatcher.as_completed([call_id])
        )

    def _send(self, round_: BufferedRound, queue: Iterator[PendingTrip]) -> None:
        users: set[str] = set()
        for index, trip in enumerate(islice(filter(round_.may_be_accepted, queue), self._window)):
            # A user's state is known only once its previous trip has been entered.
            must_wait = trip.user in users and round_.client_states.names
            has_room = not index or len(self._sent) < 2 * self._window
            users.add(trip.user)
            is_next = has_room and not must_wait and trip.key not in self._sent
            if is_next and (found := round_.request_for(trip)):
                self._sent[trip.key] = *found, self._nodes.submit([found[1]])[0]

    def _cancel(self, keys: list[tuple[int, str, int]]) -> None:
        self._nodes.dispatcher.cancel([self._sent.pop(key)[2] for key in keys])


class PrefetchingSchedule(Schedule):
    """An asynchronous schedule that knows which trips end in a round before they are trained."""

    @cached_property
    def _prefetcher(self) -> Prefetcher:
        return Prefetcher(
            self._nodes, sum(s.info.workers for s in self._federation.population.shards)
        )


class SimulatedArrivals(PrefetchingSchedule):
    """Trips arrive by a fleet's virtual clock. Without a fleet every device is alike, and a step
    takes one unit of a time that is not shown."""

    @override
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        round_, fleet = BufferedRound(self._parts, state, self._due), self._federation.fleet
        pending, clock, due, accepted, idle = (
            round_.pending,
            state.clock,
            list[PendingTrip](),
            0,
            0.0,
        )
        while not round_.is_full(accepted, len(due)):
            # All trips that end at one moment are entered before any new one starts.
            if not pending or pending[0].due > clock:
                self._refill(round_, clock)
                if round_.vacancies and fleet and fleet.trace:
                    opening = fleet.trace.next_opening(clock)
                    if not pending or opening < pending[0].due:
                        idle, clock = idle + (opening - clock) * (not pending), opening
                        continue
            due.append(round_.remove(pending[0]))
            clock, accepted = max(clock, due[-1].due), accepted + round_.may_be_accepted(due[-1])
        self._prefetcher.end(round_, due)
        if fleet:
            return round_.finish(round(clock - state.clock, 6), round(idle, 6))
        after, result = round_.finish(None)
        return replace(after, clock=clock), result

    def _refill(self, round_: BufferedRound, clock: float) -> None:
        """Start trips until train.concurrency are pending, skipping users whose host is busy."""
        fleet = self._federation.fleet
        devices = fleet.devices if fleet and fleet.has_hosts else None
        while round_.vacancies > 0:
            hosts = {devices[t.user].host for t in round_.pending} - {None} if devices else set()
            pool = round_.candidates(clock, partial(_has_room, devices, hosts))
            if not pool.at_most(1):
                break
            users, start = round_.selection.choose(pool, 1 if devices else round_.vacancies, clock)
            for user in users:
                round_.start(user, start)

    def _due(self, trip: TripResult) -> float:
        if not self._federation.fleet:
            return trip.plan.start + trip.plan.steps_planned
        return round(trip.plan.start + trip.wait, 6)


def _has_room(devices: ByUser[Device] | None, busy_hosts: set[str | None], user: str) -> bool:
    return not (devices and devices[user].host in busy_hosts)
