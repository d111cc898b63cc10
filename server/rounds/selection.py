"""A selector during one round: what it is told, what it costs, and what the server learns."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from fedpace.common.errors import FedpaceError, RunError
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.training import examples_seen
from fedpace.common.seeding import stream
from fedpace.server.federation import Federation
from fedpace.server.rounds.probes import candidate_losses
from fedpace.server.selection.base import PoolSelector, Selector
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import PartState, Seen, ServerState
from fedpace.server.trips import TripResult

PART_NAME = "selector"
AskLosses = Callable[[list[str], int | None], dict[str, float]]


class LossesPending(BaseException):
    """Ends a call of `select` whose losses have not come yet. No selector's `except` catches it."""


class Turn(NamedTuple):
    """What tells one call of `select` from the next. A call that is repeated keeps its turn."""

    round: int
    number: int
    clock: float


class SelectionContext:
    """Calls the selector, and keeps its state and the users' histories."""

    def __init__(self, federation: Federation, selector: Selector, state: ServerState) -> None:
        self._federation, self._selector, self._state = federation, selector, state
        self._round, self._clock, self._turn = state.round + 1, state.clock, 0
        self._name = federation.config.selection.name
        self._memory = state.parts.get(PART_NAME, PartState({}, {})).as_dict()
        self.probed = 0
        """The users who have been sent the model for their loss."""

    def cohort(self) -> tuple[list[str], float]:
        """Return a synchronous cohort, and the seconds spent on waiting for users and losses."""
        federation, clock = self._federation, self._state.clock
        while not (pool := federation.candidates(self._round, clock)).at_most(1):
            assert federation.fleet and federation.fleet.trace
            clock = federation.fleet.trace.next_opening(clock)
        users, clock = self.choose(pool, federation.config.cohort, clock)
        return users, round(clock - self._state.clock, 6)

    def next_turn(self, clock: float) -> Turn:
        """Return the turn of a new call."""
        self._turn += 1
        return Turn(self._round, self._turn - 1, clock)

    def choose(
        self,
        pool: CandidatePool,
        count: int,
        clock: float,
        ask: AskLosses | None = None,
        turn: Turn | None = None,
    ) -> tuple[list[str], float]:
        """Return the selector's choice, and the time after any wait for losses. An `ask` of the
        caller's may raise LossesPending, which leaves the selector's state as it was."""
        federation, selector = self._federation, self._selector
        count, self._clock, turn = pool.at_most(count), clock, turn or self.next_turn(clock)
        failure, passing = f"The selector {self._name} fails", (FedpaceError, LossesPending)
        with wrap_user_errors(failure, self._name, RunError, passing):
            selector.sizes = MappingProxyType(federation.population.sizes)
            selector.seen = MappingProxyType(self._state.seen)
            selector.options = MappingProxyType(federation.config.selection.options)
            selector.state = deepcopy(self._memory) if ask else self._memory
            selector.round, selector.turn = turn.round, turn.number
            selector.clock = federation.timing.now(turn.clock)
            selector.rng = stream(
                federation.config.seed, "selection", turn.round, repeat=turn.number
            )
            selector._probe = partial(self._losses, pool, ask)
            if isinstance(selector, PoolSelector):
                chosen = selector.select_from(pool, count)
            else:
                chosen = selector.select(list(pool.listed), count)
            is_list = isinstance(chosen, Iterable) and not isinstance(chosen, str)
            users = list(map(str, chosen)) if is_list else []
        self._memory = selector.state
        if not 1 <= len(set(users)) == len(users) <= count:
            raise RunError(
                f"The selector {self._name} must return a list of 1 to {count} different users, "
                f"and gave {repr(users or chosen)[:100]}."
            )
        self._check_candidates(users, pool, "chose")
        return users, self._clock

    def record(
        self, trips: list[TripResult], waited: float
    ) -> tuple[dict[str, PartState], dict[str, Seen]]:
        """Return the selector's state and the users' histories after those trips. Nothing is
        learnt from a reply that comes after the server has `waited` that long."""
        if isinstance(self._selector, PoolSelector) and not self._selector.reads_history:
            return {}, {}
        seen = dict(self._state.seen)
        for trip in trips:
            seen[trip.plan.user] = self._history(seen.get(trip.plan.user), trip, waited)
        with wrap_user_errors(f"The state of {self._name} cannot be saved", self._name, RunError):
            saved = PartState.of(self._memory, {})
        saved.check(f"The selector {self._name}")
        return {PART_NAME: saved}, seen

    def _history(self, before: Seen | None, trip: TripResult, waited: float) -> Seen:
        plan, report, is_timed = trip.plan, trip.report, trip.seconds is not None or trip.wait > 0
        seen = (before or Seen(0, 0, "", None))._replace(
            round=self._round,
            trips=1 + (before.trips if before else 0),
            status="late" if round(trip.wait, 6) > waited else trip.status,
            seconds=self._federation.timing.now(round(min(trip.wait, waited), 6))
            if is_timed
            else None,
        )
        if not (trip.accepted and report):
            return seen
        samples = min(plan.samples, examples_seen(trip.steps, plan.samples, plan.batch_size))
        rms = report.loss_rms if 0 <= (report.loss_rms or 0) < math.inf else None
        loss = None if plan.fixed_point or plan.dp_sgd else report.loss
        return seen._replace(samples=samples, loss=loss, loss_rms=rms)

    def _losses(
        self, pool: CandidatePool, ask: AskLosses | None, users: list[str], samples: int | None
    ) -> dict[str, float]:
        federation = self._federation
        if federation.config.privacy.secure_aggregation:
            raise RunError(
                f"The selector {self._name} calls `losses`, and under privacy.secure_aggregation "
                "the server sees only the sum. Remove one of them."
            )
        if federation.config.privacy.method == "dp-sgd":
            raise RunError(
                f"The selector {self._name} calls `losses`, and under privacy.unit = sample a site "
                "sends no loss, which has no noise. Remove one of them."
            )
        if federation.submodels:
            raise RunError(
                f"The selector {self._name} calls `losses`, which needs the whole model on every "
                "device. Go by the losses in `seen`, or remove submodel.rule."
            )
        self._check_candidates(users, pool, "asks")
        users = [
            u for u in users if not federation.nodes.absence(federation.population.shard_of[u])
        ]
        if ask:
            return ask(users, samples)
        query = candidate_losses(federation, self._state, users, samples, self._clock)
        losses, seconds = federation.nodes.run(query)
        self.probed += len(users)
        self._clock = federation.timing.now(round(self._clock + seconds, 6)) or self._clock
        return losses

    def _check_candidates(self, users: list[str], pool: CandidatePool, verb: str) -> None:
        if unknown := [user for user in users if user not in pool]:
            raise RunError(
                f"The selector {self._name} {verb} {min(map(repr, unknown))}, who is no candidate. "
                "Keep to the list that `select` is given."
            )
