"""Synchronous rounds, and the baseline that trains on all the data in one place."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from typing_extensions import override

from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.training import PooledSample, examples_seen, steps_per_epoch
from fedpace.server.ledger import RoundResult
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.rounds.round import Parts, Round, RoundTimes
from fedpace.server.schedules.base import Schedule
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import SpilledArrays
from fedpace.server.trips import Failure, TripPlan, TripResult, cut_surplus, plan_trips

EVERYBODY = "(all users)"


class Synchronous(Schedule):
    """The server steps once a whole cohort has replied."""

    @override
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        cohort = CohortRound(self._parts, state)
        users = cohort.select()
        requests = cohort.plan(users)
        replies = cohort.dispatch(requests)
        trips = cohort.validate(replies)
        times = cohort.aggregate(trips)
        cohort.step(times)
        cohort.probe()
        return cohort.record()


class CohortRound(Round):
    """A synchronous round. Replies stream from `dispatch` to `aggregate`, so few are in memory."""

    def __init__(self, parts: Parts, state: ServerState) -> None:
        super().__init__(parts, state)
        self._selecting = self._start = 0.0
        self._expected: list[TripResult] = []
        self._sent: list[tuple[int, NodeRequest]] = []

    def select(self) -> list[str]:
        """Return the users who are asked to train."""
        users, self._selecting = self.selection.cohort()
        return users

    def plan(self, users: list[str]) -> list[NodeRequest]:
        """Decide each user's steps, and return the requests of those who may be accepted."""
        # A private round may draw nobody, and a replay's time may run out before anybody came.
        if not (plans := self.planning.plans(self.number, users)):
            return []
        self._start = round(self.state.clock + self._selecting + self.aggregator.begin(plans), 6)
        corrections: list[SpilledArrays | None] = []
        for index, plan in enumerate(plans):
            correction = self.pipeline.correction(plan.user)
            down, up = self.traffic(plan.width, correction)
            plans[index] = replace(plan, bytes_down=down, bytes_up=up, start=self._start)
            corrections.append(None if correction is None else self.spill.put([correction]))
        trips = map(
            self.aggregator.admit, map(self.failed_if_absent, self.federation.timing.plan(plans))
        )
        # Where the timing knows when they will arrive, the surplus is known already.
        self._expected = cut_surplus(list(trips), self.config.most_accepted)
        self._sent = [
            (index, self.request(trip, self.state.weights, self.mu)._replace(correction=correction))
            for index, (trip, correction) in enumerate(
                zip(self._expected, corrections, strict=True)
            )
            if trip.accepted
        ]
        return [request for _, request in self._sent]

    def dispatch(self, requests: list[NodeRequest]) -> Iterator[Reply]:
        """Send the requests, and yield their replies as they come."""
        return self.federation.nodes.exchange(requests)

    def validate(self, replies: Iterable[Reply]) -> Iterator[TripResult]:
        """Yield how each trip went, in summing order, so that no byte depends on arrival."""
        results, wanted = self._results(replies), self.config.most_accepted
        if len(self._sent) > wanted:
            # Real devices share nodes, so which were first is known only once all have come.
            held = {index: self._hold(trip) for index, trip in results}
            final = cut_surplus([held[index][0] for index in range(len(held))], wanted)
            for index, trip in enumerate(final):
                yield replace(held.pop(index)[1](), failure=trip.failure)
            return
        early, turn = {}, 0
        for index, trip in results:
            if index > turn:
                early[index] = self._hold(trip)[1]
                continue
            yield trip
            while (turn := turn + 1) in early:
                yield early.pop(turn)()

    def aggregate(self, trips: Iterable[TripResult]) -> RoundTimes:
        """Enter the trips in the ledger and sum their updates. Return how long the round took."""
        for trip in trips:
            self.add(trip)
        if not self.ledger.trips:
            return RoundTimes(self.federation.timing.now(self._selecting), self._selecting, 0)
        waited = self.federation.timing.round_seconds(self.ledger.trips)
        extra = self.aggregator.end(self.ledger, self._start + (waited or 0))
        if waited is None:
            return RoundTimes()
        return RoundTimes(round(self._selecting + waited + extra, 6), self._selecting, waited)

    def _results(self, replies: Iterable[Reply]) -> Iterator[tuple[int, TripResult]]:
        yield from ((i, trip) for i, trip in enumerate(self._expected) if not trip.accepted)
        for reply in replies:
            index, request = self._sent[reply.id]
            yield index, self.validate_one(self._expected[index], request, reply)

    def _hold(self, trip: TripResult) -> tuple[TripResult, Callable[[], TripResult]]:
        """Return a trip without its update, and a function that gives the whole trip back."""
        bare, restore = replace(trip, update=None), trip.update and trip.update.spill(self.spill)
        return bare, lambda: replace(bare, update=restore and restore())


class Central(Schedule):
    """One node trains on everybody's data. A round sees as many samples as a federated one of the
    same config plans to."""

    @override
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        assert self._federation.population.holder_of_all
        round_, (shard, users) = (
            Round(self._parts, state),
            self._federation.population.holder_of_all,
        )
        (trip,) = self._federation.timing.plan([self._plan(round_)])
        trip = replace(trip, node=trip.node or shard.name)
        if self._nodes.absence(shard):
            trip = trip.failed(Failure("lost", "the node that holds everything is away"))
        if trip.accepted:
            pool = PooledSample(users=users, samples=trip.plan.samples)
            content = round_.train_request(trip.plan, trip.steps, 0).model_copy(
                update={"pool": pool}
            )
            request = NodeRequest(
                shard, Request(content, state.weights), self._config.nodes.timeout
            )
            trip = round_.validate_one(trip, request, *self._nodes.exchange([request]))
        round_.add(trip)
        round_.step(RoundTimes())
        return round_.record()

    def _plan(self, round_: Round) -> TripPlan:
        train, population = self._config.train, self._federation.population
        everybody = CandidatePool(population.trainable)
        cohort, _ = round_.selection.choose(everybody, train.clients_per_round, 0)
        plans = plan_trips(self._config, round_.number, cohort, population.sizes)
        samples = sum(examples_seen(p.steps_planned, p.samples, p.batch_size) for p in plans)
        size = sum(p.samples for p in plans) if train.batch_size == "full" else train.batch_size
        size = min(size, samples)
        return TripPlan(round_.number, EVERYBODY, samples, size, steps_per_epoch(samples, size))
