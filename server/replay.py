"""The parts of a replay, which read from an earlier run's ledger all that time decided."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.data.user_lists import STRINGS
from fedpace.common.errors import InputError
from fedpace.common.plugins import short_name
from fedpace.common.secure.primitives import SeededMask
from fedpace.server.aggregation.secure import FixedPointSum
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM
from fedpace.server.federation import Federation
from fedpace.server.ledger import RoundResult
from fedpace.server.rounds.planning import Planning
from fedpace.server.rounds.probes import Observation, Prober
from fedpace.server.rounds.round import Parts
from fedpace.server.rounds.selection import SelectionContext
from fedpace.server.schedules.pending import BufferedRound
from fedpace.server.schedules.simulated import PrefetchingSchedule
from fedpace.server.selection.base import Selector
from fedpace.server.state import PartState, ServerState
from fedpace.server.storage import user_table
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import KEPT, LedgerRow, RoundRow, read_ledger, read_rounds
from fedpace.server.timing.base import Timing
from fedpace.server.timing.models import Simulated
from fedpace.server.trips import SURPLUS, Failure, TripPlan, TripResult, traffic

# Where a replay's state keeps the losses that the original run observed some rounds later.
PROBED_LOSSES = "probed-losses"


@dataclass(frozen=True)
class History:
    """A run's finished rounds, for a replay to look up."""

    folder: Path
    users: dict[str, str]
    """Each user's node."""
    rounds: dict[int, RoundRow]
    ledger: list[LedgerRow]
    config: Config
    has_probes: bool
    """Whether the run's algorithm is known to have asked for losses."""
    algorithm_sha256: str | None

    @classmethod
    def read(cls, folder: Path, rounds_needed: int) -> Self:
        """Read a run's tables, and refuse them if a row is missing."""
        record = RunRecord.read(folder)
        if record.rounds_done < rounds_needed:
            raise InputError(
                f"The ledger has only {record.rounds_done} rounds to replay. Lower rounds."
            )
        users = {row.user: row.node for row in user_table.read(folder)}
        if record.dataset and len(users) != record.dataset.users:
            raise InputError(
                f"{folder / user_table.FILE_NAME} is cut short or was edited: it has {len(users)} "
                f"of the run's {record.dataset.users} users. Put the original back."
            )
        rounds = {row.round: row for row in read_rounds(folder, record.rounds_done)}
        ledger = read_ledger(folder, record.rounds_done, record.ledger_rows)
        probes = record.config.algorithm.mu_rule == "adaptive" and not record.earlier_methods
        probes = probes or any(row.panel_loss is not None for row in rounds.values())
        return cls(folder, users, rounds, ledger, record.config, probes, record.algorithm_sha256)

    def decides_probes(self, config: Config) -> bool:
        """Return whether a replay under that config observes only the losses that the run did. The
        same custom algorithm may have asked for them and never had an answer."""
        then, now = self.config.algorithm, config.algorithm
        return self.has_probes or (
            then.model_dump(exclude={"name"}) == now.model_dump(exclude={"name"})
            and short_name(then.name) == short_name(now.name)
            and self.algorithm_sha256 == CUSTOM_ALGORITHM.digest(now.name)
        )

    @cached_property
    def indices(self) -> dict[tuple[int, str, int], int]:
        """The index of each ledger row, by its key."""
        return {row.key: index for index, row in enumerate(self.ledger)}

    @cached_property
    def started(self) -> dict[int, list[LedgerRow]]:
        """The trips that started in each round."""
        found = defaultdict(list)
        for row in self.ledger:
            found[row.round - row.staleness].append(row)
        return found

    def skipped_evaluation(self, round_number: int) -> bool:
        """Return whether an evaluation was due then, and the nodes were too far behind for it."""
        return (
            self.config.evaluates(round_number) and self.rounds[round_number].eval_seconds is None
        )

    def unscored_in(self, round_number: int) -> set[str]:
        """Return the users whose nodes were away at that round's evaluation, or else at the last
        one before it."""
        while round_number and self.rounds[round_number].eval_seconds is None:
            round_number -= 1
        if not (text := round_number and self.rounds[round_number].absent_nodes):
            return set()
        try:
            absent = STRINGS.validate_json(text)
        except ValueError:
            raise InputError(
                f"{self.folder / RoundRow.file_name} is damaged in round {round_number}, column "
                "absent_nodes. Put the original back."
            ) from None
        return {user for user, node in self.users.items() if node in absent}

    def row(self, plan: TripPlan) -> LedgerRow:
        """Return the row of a planned trip."""
        row = self.ledger[self.indices[plan.key]] if plan.key in self.indices else None
        if row is None or not row.steps_done <= row.steps_planned == plan.steps_planned:
            raise InputError(
                f"{self.folder / LedgerRow.file_name} has no row for round {plan.round}, user "
                f"{plan.user!r} with {plan.steps_planned} planned steps. If it was edited, put the "
                "original back."
            )
        return row

    def has_same_traffic(self, plans: list[TripPlan], model_bytes: int) -> bool:
        """Return whether a round's trips send the bytes that they sent then."""
        rows = list(map(self.row, plans))
        then = self.rounds[rows[0].round]
        probes = (then.polled or 0) * model_bytes
        return traffic(plans, rows) == (then.bytes_down - probes, then.bytes_up)


class RecordedSelection(SelectionContext):
    """Takes each cohort from the ledger, so a replay needs neither the selector nor a trace."""

    def __init__(
        self, history: History, federation: Federation, selector: Selector, state: ServerState
    ) -> None:
        super().__init__(federation, selector, state)
        self._recorded, self.probed = history, history.rounds[self._round].polled or 0

    @override
    def cohort(self) -> tuple[list[str], float]:
        history, sizes = self._recorded, self._federation.population.sizes
        users = [row.user for row in history.started[self._round]]
        if unknown := [user for user in users if user not in sizes]:
            raise InputError(
                f"{history.folder / LedgerRow.file_name} names {unknown[0]!r}, who is no user with "
                "training data. If it was edited, put the original back."
            )
        then = history.rounds[self._round]
        # A round has no users if the run's time ended before any of them started.
        return users, (then.selection_seconds if users else then.fleet_seconds) or 0


class RecordedPlanning(Planning):
    """Takes each trip's deadline and width from the ledger, and its steps if a planner set them."""

    def __init__(self, history: History, federation: Federation, state: ServerState) -> None:
        super().__init__({}, federation, state)
        self._history = history

    @override
    def _decide(self, plan: TripPlan) -> TripPlan:
        history, submodels = self._history, self._federation.submodels
        if self._config.train.planner and plan.key in history.indices:
            steps = history.ledger[history.indices[plan.key]].steps_planned
            plan = replace(plan, steps_planned=steps)
        row = history.row(plan)
        if row.width not in (submodels.costs if submodels else [1]):
            raise InputError(
                f"{history.folder / LedgerRow.file_name} has the width {row.width:g}, which the "
                "run did not have. If it was edited, put the original back."
            )
        # Before format 5 the ledger had no deadlines, and the config had the only one.
        deadline = row.deadline if self._config.train.planner else row.deadline or plan.deadline
        return self.decided(plan, plan.steps_planned, deadline, row.width)


class RecordedTrips(Timing):
    """Gives each trip the steps, times and faults that it had."""

    def __init__(self, config: Config, history: History) -> None:
        super().__init__(config)
        self._history = history

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        return [_trip(plan, self._history.row(plan)) for plan in plans]


class RecordedCohorts(RecordedTrips):
    """The same for synchronous rounds. Transfer times, and who came too late for an over-selected
    round, hold only while the same bytes travel."""

    def __init__(
        self, config: Config, history: History, simulated: Simulated | None, model_bytes: int
    ) -> None:
        """`simulated` is the run's virtual clock, if it had one."""
        super().__init__(config, history)
        self._simulated, self._model_bytes = simulated, model_bytes

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        trips, rows = super().plan(plans), list(map(self._history.row, plans))
        same_uploads = all(
            _reopened(trip).accepted == (row.status in KEPT or trip.failure == SURPLUS)
            for trip, row in zip(trips, rows, strict=True)
        )
        if same_uploads and self._history.has_same_traffic(plans, self._model_bytes):
            return trips
        return self._retimed(trips, sum(row.status in KEPT for row in rows))

    @override
    def now(self, clock: float) -> float | None:
        had_clock = self._simulated or self._history.rounds[1].fleet_seconds is not None
        return clock if had_clock else None

    @override
    def round_seconds(self, trips: list[TripResult]) -> float | None:
        if all(_times(trip) == _times(self._history.row(trip.plan)) for trip in trips):
            then = self._history.rounds[trips[0].plan.round]
            apart = (then.selection_seconds or 0) + (then.secure_seconds or 0)
            return then.fleet_seconds and max(0, then.fleet_seconds - apart)
        return self._simulated.round_seconds(trips) if self._simulated else None

    def _retimed(self, before: list[TripResult], accepted: int) -> list[TripResult]:
        was_late = [trip.failure == SURPLUS for trip in before]
        # Nobody took the place of a user who was counted on and then failed.
        wanted = accepted if any(was_late) else self._config.most_accepted
        trips = list(map(_reopened, before))
        if self._simulated:
            trips = self._simulated.fleet.retimed(trips)
            order = [(False, trip.duration) for trip in trips]
        else:
            # What other bytes would take a real link is unknown, so the order stays as it was.
            order = [(late, trip.duration) for late, trip in zip(was_late, trips, strict=True)]
            trips = [replace(trip, transfer_seconds=None) for trip in trips]
        usable = [index for index, trip in enumerate(trips) if trip.accepted]
        for index in sorted(usable, key=order.__getitem__)[wanted:]:
            trips[index] = replace(trips[index], failure=SURPLUS)
        return trips


class RecordedArrivals(PrefetchingSchedule):
    """An asynchronous run's trips, in the order of its ledger."""

    def __init__(self, parts: Parts, history: History) -> None:
        super().__init__(parts, history.skipped_evaluation)
        self._history = history

    @override
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        history = self._history
        round_ = BufferedRound(self._parts, state, lambda trip: history.indices[trip.plan.key])
        for row in history.started[round_.number]:
            round_.start(row.user, row.start_seconds or 0, row.repeat)
        due, pending, then = [], round_.pending, history.rounds[round_.number]
        while pending and history.ledger[int(pending[0].due)].round == round_.number:
            due.append(round_.remove(pending[0]))
        self._prefetcher.end(round_, due)
        plans, model_bytes = [t.plan for t in round_.ledger.trips], round_.codec.bytes_down
        has_lost_time = state.round and not state.clock and history.rounds[1].fleet_seconds
        is_other = plans and not history.has_same_traffic(plans, model_bytes)
        if then.fleet_seconds is None or has_lost_time or is_other:
            # Other bytes would have come in another order, which the ledger cannot tell.
            round_.ledger.forget_times()
            return round_.finish(None)
        return round_.finish(then.fleet_seconds, then.selection_seconds or 0)


class RecordedProber(Prober):
    """Asks for losses after the steps, and observes them after the steps, that the run did."""

    def __init__(self, federation: Federation, history: History) -> None:
        super().__init__(federation)
        self._rounds = history.rounds
        self._asked = {
            r.panel_round or r.round for r in history.rounds.values() if r.panel_loss is not None
        }

    @override
    def probe(
        self, state: ServerState, wanted: dict[str, list[str]]
    ) -> tuple[ServerState, Observation | None]:
        earlier, fresh = None, None
        if (asked := self._rounds[state.round].panel_round) and PROBED_LOSSES in state.parts:
            earlier = Observation(state.parts[PROBED_LOSSES].as_dict(), asked)
        if state.round in self._asked:
            _, fresh = super().probe(state, wanted)
        if not fresh or (self._rounds[state.round].panel_loss is not None and not asked):
            return state, fresh or earlier
        kept = {PROBED_LOSSES: PartState.of(fresh.losses, {})}
        return replace(state, parts=state.parts | kept), earlier


class UnmaskedSum(FixedPointSum):
    """The secure sum's integers without its masks, at the costs that the protocol had."""

    def __init__(
        self, history: History, federation: Federation, round_number: int, *rest: Any
    ) -> None:
        super().__init__(federation, round_number, *rest)
        self._then = history.rounds[round_number]

    @override
    def begin(self, plans: list[TripPlan]) -> float:
        super().begin(plans)
        # They depended on which users shared a node.
        self._graph.neighbours = self._then.secure_neighbours or self._graph.neighbours
        self._graph.threshold = self._then.secure_threshold or self._graph.threshold
        return 0

    @override
    def _masks(self, trips: list[TripResult], clock: float) -> list[SeededMask]:
        return []

    @override
    def _costs(self) -> tuple[float | None, int]:
        return self._then.secure_seconds, self._then.key_bytes or 0


def _trip(plan: TripPlan, row: LedgerRow) -> TripResult:
    failure = None if row.status in (*KEPT, "dropped") else Failure(row.status, row.note)
    return TripResult(plan, row.steps_done, row.seconds, row.transfer_seconds, failure, row.node)


def _reopened(trip: TripResult) -> TripResult:
    """Undo being surplus, which was the server's decision and no fact about the user."""
    return replace(trip, failure=None) if trip.failure == SURPLUS else trip


def _times(trip: TripResult | LedgerRow) -> tuple[float | None, float | None, bool]:
    return trip.seconds, trip.transfer_seconds, trip.status == "late"
