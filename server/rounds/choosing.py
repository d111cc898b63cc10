"""The selector during one round: what it is told, what it costs, and what the server learns."""

import math
from collections.abc import Iterable
from functools import partial
from types import MappingProxyType

from fedpace.common.errors import FedpaceError, RunError
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.training import examples_seen
from fedpace.common.seeding import stream
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.ledger import Entry
from fedpace.server.rounds.polling import poll
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.selection.sampling import Uniform
from fedpace.server.state import PartState, Seen, ServerState
from fedpace.server.timing.base import awaited

PART_NAME = "selector"


class Choosing:
    def __init__(self, federation: Federation, state: ServerState, roster: NodeRegistry) -> None:
        self._federation, self._state, self._roster = federation, state, roster
        self._number, self._now, self._turn = state.round + 1, state.clock, 0
        self._name = federation.config.selection.name
        self._memory = state.parts.get(PART_NAME, PartState({}, {})).thawed()
        self.polled = 0
        if federation.replayed:
            self.polled = federation.replayed.rounds[self._number].polled or 0

    def cohort(self) -> tuple[list[str], float]:
        """Of a synchronous round, and the seconds that it took to wait for users and ask them."""
        federation, config, clock = self._federation, self._federation.config, self._state.clock
        if (then := federation.replayed) and (config.fleet.trace or self._name != "uniform"):
            users = [row.user for row in then.begun[self._number]]
            return users, then.rounds[self._number].selection_seconds or 0
        while not (crowd := federation.crowd(self._number, clock)).at_most(1):
            assert federation.fleet and federation.fleet.trace
            clock = federation.fleet.trace.next_opening(clock)
        users, clock = self.choose(crowd, config.cohort, clock)
        return users, round(clock - self._state.clock, 6)

    def choose(self, crowd: CandidatePool, count: int, clock: float) -> tuple[list[str], float]:
        """Also gives the moment at which the choice is made, which polls delay."""
        federation, selector = self._federation, self._federation.selector
        config, count, self._now = federation.config, crowd.at_most(count), clock
        with wrap_user_errors(
            f"The selector {self._name} fails", self._name, RunError, (FedpaceError,)
        ):
            selector.sizes = MappingProxyType(federation.population.sizes)
            selector.seen = MappingProxyType(self._state.seen)
            selector.options = MappingProxyType(config.selection.options)
            selector.state, selector.round, selector.turn = self._memory, self._number, self._turn
            selector.clock = clock if federation.has_clock else None
            selector.rng = stream(config.seed, "selection", self._number, repeat=self._turn)
            selector._poll = partial(self._poll, crowd)
            chosen = selector._from_crowd(crowd, count)
            is_list = isinstance(chosen, Iterable) and not isinstance(chosen, str)
            users = list(map(str, chosen)) if is_list else []
        self._memory, self._turn = selector.state, self._turn + 1
        if not 1 <= len(set(users)) == len(users) <= count:
            raise RunError(
                f"The selector {self._name} must return a list of 1 to {count} different users, "
                f"and gave {repr(users or chosen)[:100]}."
            )
        self._check_available(users, crowd, "chose")
        return users, self._now

    def close(
        self, entries: list[Entry], waited: float
    ) -> tuple[dict[str, PartState], dict[str, Seen]]:
        """Nothing is learnt from a reply after the server has `waited` that long."""
        if isinstance(self._federation.selector, Uniform):
            return {}, {}
        seen = dict(self._state.seen)
        for entry in entries:
            seen[entry.row.user] = self._learnt(seen.get(entry.row.user), entry, waited)
        with wrap_user_errors(f"The state of {self._name} cannot be saved", self._name, RunError):
            saved = PartState.of(self._memory, {})
        if odd := saved.unfit():
            raise RunError(f"The selector {self._name}: state[{odd[0]!r}] is no array or number.")
        return {PART_NAME: saved}, seen

    def _learnt(self, before: Seen | None, entry: Entry, waited: float) -> Seen:
        job, row, result = entry
        seconds = awaited(self._federation.config, row)
        is_timed = self._federation.has_clock and (row.seconds is not None or seconds > 0)
        seen = (before or Seen(0, 0, "", None))._replace(
            round=row.round,
            trips=1 + (before.trips if before else 0),
            status="late" if round(seconds, 6) > waited else row.status,
            seconds=round(min(seconds, waited), 6) if is_timed else None,
        )
        if not (row.weight and result):
            return seen
        samples = min(job.samples, examples_seen(row.steps_done, job.samples, job.batch_size))
        rms = result.loss_rms if 0 <= (result.loss_rms or 0) < math.inf else None
        return seen._replace(samples=samples, loss=result.loss, loss_rms=rms)

    def _poll(
        self, crowd: CandidatePool, users: list[str], samples: int | None
    ) -> dict[str, float]:
        self._check_available(users, crowd, "asks")
        found = poll(self._federation, self._state, self._roster, users, samples, self._now)
        self.polled += found.reached
        if self._federation.has_clock:
            self._now = round(self._now + found.seconds, 6)
        return found.losses

    def _check_available(self, users: list[str], crowd: CandidatePool, verb: str) -> None:
        if strangers := [user for user in users if user not in crowd]:
            who = min(map(repr, strangers))
            raise RunError(f"The selector {self._name} {verb} {who}, who is no candidate.")
