"""Timing by an earlier run's ledger."""

from dataclasses import dataclass, replace

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.common.protocol.training import TrainResult
from fedpace.server.storage.history import History
from fedpace.server.storage.tables import KEPT, LedgerRow
from fedpace.server.timing.base import (
    SURPLUS,
    Allotment,
    Failure,
    TripPlan,
    TripResult,
    arrival,
    traffic,
)
from fedpace.server.timing.modelled import Modelled


@dataclass(frozen=True)
class Recorded:
    """Steps, training times and faults are as they were. Transfers, and who came too late for an
    over-selected round, are so only while the same bytes travel."""

    config: Config
    history: History
    modelled: Modelled | None
    """The run's virtual clock, if it had one."""
    model_bytes: int

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        rows = [self._row(job) for job in jobs]
        trips = [_trip(job, row) for job, row in zip(jobs, rows, strict=True)]
        if not self._same_bytes_travel(trips, rows):
            trips = self._retimed(trips, rows)
        return [Allotment(trip) for trip in trips]

    def observe(
        self, expected: TripResult, result: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        return expected

    def round_seconds(self, ledger: list[LedgerRow]) -> float | None:
        before = [self.history.ledger[self.history.places[row.key]] for row in ledger]
        if list(map(_timing_of, before)) == list(map(_timing_of, ledger)):
            then = self.history.rounds[ledger[0].round]
            apart = (then.selection_seconds or 0) + (then.secure_seconds or 0)
            return then.fleet_seconds and max(0, then.fleet_seconds - apart)
        return self.modelled.round_seconds(ledger) if self.modelled else None

    def same_sizes(self, jobs: list[TripPlan], rows: list[LedgerRow]) -> bool:
        then = self.history.rounds[rows[0].round]
        polls = (then.polled or 0) * self.model_bytes
        return traffic(jobs, rows) == (then.bytes_down - polls, then.bytes_up)

    def _row(self, job: TripPlan) -> LedgerRow:
        place = self.history.places.get((job.round, job.user, job.repeat))
        row = None if place is None else self.history.ledger[place]
        if row is None or not row.steps_done <= row.steps_planned == job.steps_planned:
            raise InputError(
                f"{self.history.folder / LedgerRow.file_name} has no row for round {job.round}, "
                f"user {job.user!r} with {job.steps_planned} planned steps. Was it edited?"
            )
        return row

    def _same_bytes_travel(self, trips: list[TripResult], rows: list[LedgerRow]) -> bool:
        return self.same_sizes([trip.job for trip in trips], rows) and all(
            _reopened(trip).counts(self.config) == (row.status in KEPT or trip.failure == SURPLUS)
            for trip, row in zip(trips, rows, strict=True)
        )

    def _retimed(self, before: list[TripResult], rows: list[LedgerRow]) -> list[TripResult]:
        was_late = [trip.failure == SURPLUS for trip in before]
        # A user who was counted on and then failed left a place that nobody took.
        kept = sum(row.status in KEPT for row in rows)
        places = kept if any(was_late) else self.config.train.clients_per_round
        trips = list(map(_reopened, before))
        if self.modelled:
            trips = self.modelled.fleet.retimed(trips)
            order = [(False, arrival(trip)) for trip in trips]
        else:
            # What other bytes take a real link is unknown, so the order stays as it was.
            order = list(zip(was_late, map(arrival, trips), strict=True))
            trips = [replace(trip, transfer_seconds=None) for trip in trips]
        usable = [index for index, trip in enumerate(trips) if trip.counts(self.config)]
        for index in sorted(usable, key=order.__getitem__)[places:]:
            trips[index] = replace(trips[index], failure=SURPLUS)
        return trips


class RecordedSingly(Recorded):
    """An asynchronous run's trips. Each keeps its place in the order, whatever bytes travel."""

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        return [Allotment(_trip(job, self._row(job))) for job in jobs]


def _trip(job: TripPlan, row: LedgerRow) -> TripResult:
    failure = None if row.status in (*KEPT, "dropped") else Failure(row.status, row.note)
    return TripResult(job, row.steps_done, row.seconds, row.transfer_seconds, failure, row.node)


def _reopened(trip: TripResult) -> TripResult:
    """Being surplus was the server's verdict, and no fact about the user."""
    return replace(trip, failure=None) if trip.failure == SURPLUS else trip


def _timing_of(row: LedgerRow) -> tuple[float | None, float | None, bool]:
    return row.seconds, row.transfer_seconds, row.status == "late"
