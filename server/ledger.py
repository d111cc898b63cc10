"""A round's results: a ledger row for each trip, and the totals over them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from fedpace.common.config import Config
from fedpace.server.population import Population
from fedpace.server.storage.journal import StoredRound
from fedpace.server.storage.tables import LedgerRow, RoundRow
from fedpace.server.trips import OUT_OF_TIME, Failure, TripResult, traffic


@dataclass(frozen=True)
class Evaluation:
    """The scores of one model, pooled over the users."""

    metrics: dict[str, float]
    """The pooled scores, under their names in rounds.csv."""
    users: dict[str, dict[str, float]]
    """Each user's scores, under their names in users.csv."""
    warnings: list[str] = field(default_factory=list)
    baseline: float | None = None
    """What always predicting the commonest class, or the mean, scores on the test samples."""
    resolution: float | None = None
    absent: Sequence[str] = ()
    """The shards whose nodes were away."""


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """All that a round produced beside the new state."""

    ledger: list[LedgerRow]
    metrics: dict[str, float]
    """The round's totals, under their names in rounds.csv."""
    faults: list[str]
    """Why replies were errors or were rejected."""
    warnings: list[str]
    seconds: float = 0
    evaluation: Evaluation | None = None
    eval_seconds: float | None = None

    @classmethod
    def of(cls, stored: StoredRound) -> "RoundResult":
        """Return the result of a round that was stored before its evaluation."""
        return cls(**{key: value for key, value in stored if key != "format"})

    def row(self, round_number: int, model_sha256: str) -> RoundRow:
        """Return its row of rounds.csv."""
        cells = {
            "round": round_number,
            "seconds": round(self.seconds, 6),
            "eval_seconds": None if self.eval_seconds is None else round(self.eval_seconds, 6),
            "model_sha256": model_sha256,
        }
        if self.evaluation and self.evaluation.absent:
            cells["absent_nodes"] = json.dumps(self.evaluation.absent, ensure_ascii=False)
        scores = self.evaluation.metrics if self.evaluation else {}
        return RoundRow.model_validate(cells | self.metrics | scores)


class LedgerBuilder:
    """The trips that have ended in one round, from which its rows and totals follow."""

    def __init__(self, config: Config, population: Population, round_number: int) -> None:
        self._config, self._population, self._round = config, population, round_number
        self._faults: list[str] = []
        self.trips: list[TripResult] = []
        self.warnings: list[str] = []
        self.totals: dict[str, float | None] = {}
        """Cells of rounds.csv that do not follow from the trips. None leaves a cell empty."""

    def add(self, trip: TripResult) -> None:
        """Enter a trip that has ended."""
        self.trips.append(replace(trip, update=None))
        if trip.is_fault and trip.failure:
            self._faults.append(trip.failure.note)
        if trip.accepted and trip.report and trip.report.lost_state:
            self.warnings.append(
                f"The node {self._population.shard_of[trip.plan.user].name} has lost its users' "
                "state and starts them afresh, so a replay will differ."
            )

    def cut_off(self, end: float) -> None:
        """Accept nothing, since the run's time is up at `end`. Nothing is known of a trip that is
        still under way then, and one that would have started later is left out."""
        trips, self.trips = self.trips, []
        self.totals.pop("train_loss", None)
        for trip in trips:
            if round(trip.plan.start + trip.wait, 6) <= end:
                self.trips.append(replace(trip, failure=OUT_OF_TIME) if trip.accepted else trip)
            elif trip.plan.start < end and not self._config.algorithm.is_asynchronous:
                self.trips.append(trip.failed(OUT_OF_TIME))

    def reject_all(self, note: str) -> None:
        """Reject every trip that was accepted so far."""
        failure = Failure("rejected", note)
        self.trips = [replace(t, failure=failure) if t.accepted else t for t in self.trips]

    def forget_times(self) -> None:
        """Leave out the times that a replay with other message sizes cannot know."""
        self.trips = [replace(t, transfer_seconds=None, start_seconds=None) for t in self.trips]

    def result(self, probe_bytes: int) -> RoundResult:
        """Return the rows and totals. `probe_bytes` were sent to ask candidates for losses."""
        config, rows = self._config, list(map(self._row, self.trips))
        down, up = traffic((trip.plan for trip in self.trips), rows)
        totals: dict[str, float | None] = {"bytes_down": down + probe_bytes, "bytes_up": up}
        pairs = zip(rows, self.trips, strict=True)
        if accepted := [(row, trip.report) for row, trip in pairs if row.weight and trip.report]:
            losses = math.fsum(row.weight * report.loss for row, report in accepted)
            totals["train_loss"] = losses / sum(row.weight for row, _ in accepted)
        gammas = [report.inexactness for _, report in accepted if report.inexactness is not None]
        if gammas and config.evaluates(self._round):
            totals["inexactness"] = fmean(gammas)
        if accepted and config.algorithm.is_asynchronous:
            totals["staleness"] = fmean(row.staleness for row, _ in accepted)
        metrics = {key: value for key, value in (totals | self.totals).items() if value is not None}
        warnings = [f"A user's update was unusable: {f}" for f in self._faults] + self.warnings
        return RoundResult(ledger=rows, metrics=metrics, faults=self._faults, warnings=warnings)

    def _row(self, trip: TripResult) -> LedgerRow:
        plan = trip.plan
        return LedgerRow(
            round=self._round,
            user=plan.user,
            node=trip.node or self._population.shard_of[plan.user].name,
            status=trip.status,
            steps_planned=plan.steps_planned,
            steps_done=trip.steps,
            weight=trip.weight,
            seconds=trip.seconds,
            note=trip.failure.note if trip.failure else "a faulty user" * bool(plan.fault),
            transfer_seconds=trip.transfer_seconds,
            staleness=self._round - plan.round,
            repeat=plan.repeat,
            start_seconds=trip.start_seconds,
            width=plan.width,
            deadline=plan.deadline,
        )
