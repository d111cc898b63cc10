"""Asynchronous rounds on real nodes, in which the server never waits for any one of them."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from typing_extensions import override

from fedpace.common.model.weights import layout, size_in_bytes
from fedpace.common.protocol.messages import RpcFailure
from fedpace.server.ledger import Evaluation, RoundResult
from fedpace.server.nodes.registry import BackgroundQuery, NodeRequest
from fedpace.server.population import ByUser, Shard
from fedpace.server.rounds.evaluation import evaluate
from fedpace.server.rounds.probes import GRADIENTS_AT_ONCE, Losses, candidate_losses
from fedpace.server.rounds.round import Parts
from fedpace.server.rounds.selection import LossesPending, Turn
from fedpace.server.schedules.base import FinishedRound, Schedule
from fedpace.server.schedules.pending import BufferedRound
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import PendingTrip, ServerState
from fedpace.server.storage.journal import Journal
from fedpace.server.trips import TripResult

# Looking for nodes that come and go may wait a moment, which the others should seldom pay for.
REFRESH_SECONDS = 0.5
# Each evaluation that a slow node has yet to reach holds a model.
BACKLOG_BYTES, LEAST_BACKLOG, MOST_BACKLOG = 2**27, 4, 64


class _Unscored(NamedTuple):
    finished: FinishedRound
    evaluation: BackgroundQuery[Evaluation] | None
    since: float


@dataclass
class _Choice:
    """A call of the selector, which is made again once the losses that it asks for have come."""

    pool: CandidatePool
    turn: Turn
    asked: dict[tuple[str, int | None], BackgroundQuery[Losses]] = field(default_factory=dict)

    def awaited(self) -> list[str]:
        return [user for (user, _), query in self.asked.items() if not query.advance()]


class LiveArrivals(Schedule):
    """Trips arrive when they really do. A user is asked only when its node is free, or every trip
    would soon be queued at the slowest node. Nodes evaluate earlier models between their trips."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._origin = self._next_refresh = 0.0
        self._sent: dict[int, tuple[PendingTrip, TripResult, NodeRequest]] = {}
        self._choices: list[_Choice] = []

    @override
    def rounds(self, state: ServerState, journal: Journal | None = None) -> Iterator[FinishedRound]:
        assert not journal, "No private run is asynchronous."
        self._origin, stopping = time.monotonic() - state.clock, state.stopping
        unscored: deque[_Unscored] = deque()
        while unscored or not self.is_over(state):
            if self.is_over(state):
                self._nodes.poll()
            else:
                state, result = self._timed_round(state)
                unscored.append(self._evaluating(state, result, unscored))
            # A round is yielded once it and all before it are scored.
            while unscored and (not unscored[0].evaluation or unscored[0].evaluation.advance()):
                finished, query, since = unscored.popleft()
                stopped = finished.state.stopping.stopped
                after = replace(finished.state, stopping=stopping._replace(stopped=stopped))
                result = finished.result
                if query:
                    after, result = self._scored(after, result, query.result, since)
                stopping = after.stopping
                yield finished._replace(state=after, result=result)
                if stopping.stopped:
                    return

    @override
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        round_, accepted, ended = BufferedRound(self._parts, state, self._due), 0, 0
        # After a resume, the trips that were under way are trained again.
        for trip in self._unsent(round_):
            self._send(round_, trip)
        while not round_.is_full(accepted, ended):
            if (is_accepted := self._end_one(round_)) is not None:
                accepted, ended = accepted + is_accepted, ended + 1
                continue
            if time.monotonic() >= self._next_refresh:
                self._nodes.wait_for_any()
                self._next_refresh = time.monotonic() + REFRESH_SECONDS
            self._refill(round_)
            self._nodes.poll()
        return round_.finish(round(self._clock() - state.clock, 6))

    def _evaluating(
        self, state: ServerState, result: RoundResult, unscored: deque[_Unscored]
    ) -> _Unscored:
        models = 1 + GRADIENTS_AT_ONCE * self._config.measure.dissimilarity
        room = BACKLOG_BYTES // (models * size_in_bytes(layout(state.weights)))
        limit, is_due = min(MOST_BACKLOG, max(LEAST_BACKLOG, room)), self._is_due(state)
        if (
            is_due
            and sum(bool(u.evaluation) for u in unscored) >= limit
            and not self.is_over(state)
        ):
            warning = (
                f"Evaluations were left out while a node was {limit} of them behind. Raise "
                "eval.every."
            )
            is_due, result = False, replace(result, warnings=[*result.warnings, warning])
        finished = self._finished(state, result)
        if is_due:
            query = self._nodes.start(evaluate(self._federation, state))
            return _Unscored(finished, query, time.monotonic())
        # A faulty round may turn out to be the last, which needs its model.
        if unscored and not state.faulty_rounds:
            bare = ServerState(state.round, [], stopping=state.stopping, clock=state.clock)
            finished = finished._replace(state=bare, is_checkpoint=False)
        return _Unscored(finished, None, 0)

    def _end_one(self, round_: BufferedRound) -> bool | None:
        """Enter the next trip that has ended and return whether it is accepted, or return None."""
        replies = self._nodes.dispatcher.replies
        for call_id in filter(self._sent.__contains__, replies):
            (trip, expected, request), reply = self._sent.pop(call_id), replies.pop(call_id)
            if isinstance(reply.body, RpcFailure):
                self._next_refresh = 0
            return round_.end(round_.remove(trip), round_.validate_one(expected, request, reply))
        for trip in self._unsent(round_):
            if trip.due <= self._clock():
                # Its node may be back since it was found away.
                return None if self._send(round_, trip) else round_.end(round_.remove(trip), None)
        return None

    def _refill(self, round_: BufferedRound) -> None:
        """Start trips until train.concurrency are pending, skipping users whose node is busy."""
        clock, shard_of = self._clock(), self._federation.population.shard_of
        choices, self._choices = self._choices, []
        for choice in choices:
            if choice.awaited():
                self._choices.append(choice)
            else:
                self._choose(round_, choice, clock)
        while round_.vacancies > len(self._choices):
            users = [t.user for t in round_.pending] + [
                u for c in self._choices for u in c.awaited()
            ]
            load = Counter(map(shard_of.__getitem__, users))
            free = {
                shard
                for shard in shard_of.choices
                if load[shard] < shard.info.workers and not self._nodes.absence(shard)
            }
            if not free:
                break
            # The pool must stay as it is until the selector has had its losses.
            is_free = partial(_is_free, shard_of, free, frozenset(round_.busy_users))
            if not (pool := self._federation.candidates(round_.number, clock, is_free)).at_most(1):
                break
            self._choose(round_, _Choice(pool, round_.selection.next_turn(clock)), clock)

    def _choose(self, round_: BufferedRound, choice: _Choice, clock: float) -> None:
        def ask(users: list[str], samples: int | None) -> dict[str, float]:
            for user in (user for user in users if (user, samples) not in choice.asked):
                query = candidate_losses(self._federation, round_.state, [user], samples, clock)
                choice.asked[user, samples] = self._nodes.start(query)
                round_.selection.probed += 1
            if choice.awaited():
                raise LossesPending
            found = (choice.asked[user, samples].result.by_user for user in users)
            return {user: loss for each in found for user, loss in each.items()}

        try:
            (user,), _ = round_.selection.choose(choice.pool, 1, clock, ask, choice.turn)
        except LossesPending:
            return self._choices.append(choice)
        if user not in round_.busy_users:
            self._send(round_, round_.start(user, clock))

    def _send(self, round_: BufferedRound, trip: PendingTrip) -> bool:
        if found := round_.request_for(trip):
            self._sent[self._nodes.submit([found[1]])[0]] = trip, *found
        return found is not None

    def _unsent(self, round_: BufferedRound) -> list[PendingTrip]:
        sent = {trip for trip, _, _ in self._sent.values()}
        return [trip for trip in round_.pending if trip not in sent]

    def _due(self, trip: TripResult) -> float:
        """Return when a trip ends that no node is asked for. Others end when their replies come."""
        return trip.plan.start + (0 if trip.accepted else trip.wait)

    def _clock(self) -> float:
        return round(time.monotonic() - self._origin, 6)


def _is_free(shard_of: ByUser[Shard], free: set[Shard], busy: frozenset[str], user: str) -> bool:
    return user not in busy and shard_of[user] in free
