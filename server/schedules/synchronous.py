"""A synchronous round: choose a cohort, give each user its steps, and step once all have come."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fedpace.common.config import Config
from fedpace.common.model.weights import DeviceUpdate
from fedpace.server.federation import Federation
from fedpace.server.nodes.courier import Reply
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.inspection import Returned
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.secure.concealment import concealment
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import SpillBuffer, SpilledArrays
from fedpace.server.timing.base import cut_surplus, plan_jobs

Placed = tuple[int, Returned]
"""With its place in the summing order."""


def train_cohort(
    federation: Federation, roster: NodeRegistry, state: ServerState
) -> tuple[ServerState, Training]:
    cohort = Cohort(Round(federation, state, roster))
    return cohort.merge(roster.exchange(cohort.requests, cohort.patience))


class Cohort:
    """Who is asked for how many steps. Work that is sure not to count is never sent out."""

    def __init__(self, now: Round) -> None:
        self._now, config, merger = now, now.config, now.merger

        # The selector says who trains, and the config how much each of them should do.
        users, self._selecting = now.choosing.cohort()
        jobs = plan_jobs(config, now.number, users, now.federation.population.sizes)
        self._veil = concealment(now, jobs)

        # The algorithm says what travels: the model and any correction down, and a change up.
        self._start = start = round(now.state.clock + self._selecting + self._veil.seconds, 6)
        corrections: list[SpilledArrays | None] = []
        for place, job in enumerate(jobs):
            term = merger.correction(job.user)
            down = merger.bytes_down(term)
            jobs[place] = replace(job, bytes_down=down, bytes_up=merger.bytes_up, start=start)
            corrections.append(None if term is None else merger.overflow.park([term]))

        # The timing says how many of those steps each gets. Where it also knows when they will
        # arrive, those that an over-selected round would not wait for are known already.
        allotments = now.federation.timing.allot(jobs) if jobs else []
        trips = [self._veil.admitted(now.unless_absent(each.expected)) for each in allotments]
        self._trips = cut_surplus(config, trips, config.train.clients_per_round)
        self._errands = {
            place: self._veil.prepared(
                now.errand(allotments[place], now.state.weights, merger.mu, None)
            )
            for place, trip in enumerate(self._trips)
            if trip.counts(config)
        }
        self.requests = [
            errand.request._replace(correction=corrections[place])
            for place, errand in self._errands.items()
        ]
        self.patience = max((e.patience for e in self._errands.values()), default=0)

    def merge(self, replies: Iterable[Reply]) -> tuple[ServerState, Training]:
        """Replies are summed as they come."""
        now, returns = self._now, self._returns(replies)
        if len(self.requests) > now.config.train.clients_per_round:
            returns = _first_to_arrive(now.config, returns, now.merger.overflow)
        for returned in in_summing_order(returns, now.merger.overflow):
            now.take(returned)
        # A replay's last round is empty if the time ran out before anybody was there.
        rows = now.books.rows
        waited = now.federation.timing.round_seconds(rows) if rows else 0
        self._veil.lift(self._start + (waited or 0))
        if waited is None:
            return now.close(None)
        return now.close(
            round(self._selecting + waited + self._veil.seconds, 6), self._selecting, waited
        )

    def _returns(self, replies: Iterable[Reply]) -> Iterator[Placed]:
        """One for each of the cohort, asked or not."""
        yield from ((i, Returned(t)) for i, t in enumerate(self._trips) if i not in self._errands)
        places = list(self._errands)
        for reply in replies:
            place = places[reply.position]
            yield place, self._now.inspector.judge(self._errands[place], reply)


class _Waiting:
    """A reply whose turn has not come."""

    def __init__(self, returned: Returned, overflow: SpillBuffer) -> None:
        arrays = [] if isinstance(returned.arrays, DeviceUpdate) else returned.arrays
        self._names = list(returned.client_state)
        self._parked = overflow.park([*returned.client_state.values(), *arrays])
        self.bare = replace(returned, arrays=[] if arrays else returned.arrays, client_state={})

    def take(self) -> Returned:
        arrays = self._parked.take()
        own = dict(zip(self._names, arrays, strict=False))
        return replace(self.bare, arrays=arrays[len(own) :] or self.bare.arrays, client_state=own)


def _first_to_arrive(
    config: Config, returns: Iterable[Placed], overflow: SpillBuffer
) -> Iterator[Placed]:
    """Real devices share nodes, so which of them was first is known only once all have come."""
    held = {place: _Waiting(returned, overflow) for place, returned in returns}
    trips = [held[place].bare.trip for place in range(len(held))]
    for place, trip in enumerate(cut_surplus(config, trips, config.train.clients_per_round)):
        yield place, replace(held.pop(place).take(), trip=trip)


def in_summing_order(returns: Iterable[Placed], overflow: SpillBuffer) -> Iterator[Returned]:
    """So that no byte depends on the order of arrival. An early one is held only until its turn."""
    early, turn = {}, 0
    for place, returned in returns:
        if place > turn:
            early[place] = _Waiting(returned, overflow)
            continue
        yield returned
        while (turn := turn + 1) in early:
            yield early.pop(turn).take()
