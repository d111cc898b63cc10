"""Keeping a round's books: a ledger row for each trip, and the totals over them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from fedpace.common.protocol.training import TrainResult
from fedpace.server.algorithms.base import Work, effective_steps
from fedpace.server.federation import Federation
from fedpace.server.rounds.inspection import Returned
from fedpace.server.storage.tables import LedgerRow
from fedpace.server.timing.base import OUT_OF_TIME, TripPlan, awaited, traffic


@dataclass(frozen=True)
class Training:
    ledger: list[LedgerRow]
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    faults: list[str]
    """Why replies were errors or were rejected."""
    notes: list[str] = field(default_factory=list, kw_only=True)

    @property
    def kept_any(self) -> bool:
        return any(row.weight for row in self.ledger)

    @property
    def warnings(self) -> list[str]:
        return [f"A user's work was unusable: {fault}" for fault in self.faults] + self.notes


class Entry(NamedTuple):
    job: TripPlan
    row: LedgerRow
    result: TrainResult | None

    def changed(self, cells: Mapping[str, object]) -> "Entry":
        return self._replace(row=self.row.model_copy(update=cells))


class LedgerBuilder:
    def __init__(self, federation: Federation, number: int) -> None:
        self._federation, self._number = federation, number
        self.entries: list[Entry] = []
        self._faults: list[str] = []
        self.notes: list[str] = []
        self.totals: dict[str, float | None] = {}
        """For rounds.csv, where the rows cannot tell."""

    @property
    def rows(self) -> list[LedgerRow]:
        return [entry.row for entry in self.entries]

    def enter(self, returned: Returned) -> Work | None:
        """Write its row. Gives its work if, by that row, it counts."""
        config, trip, job = self._federation.config, returned.trip, returned.trip.job
        row = LedgerRow(
            round=self._number,
            user=job.user,
            node=trip.node or self._federation.population.slot_of[job.user].name,
            status=trip.status(config),
            steps_planned=job.steps_planned,
            steps_done=trip.steps,
            weight=job.weight(config.algorithm.weighting, trip.steps) * trip.counts(config),
            seconds=trip.seconds,
            note=trip.failure.note if trip.failure else "",
            transfer_seconds=trip.transfer_seconds,
            staleness=self._number - job.round,
            repeat=job.repeat,
            start_seconds=returned.start_seconds,
        )
        task, result = returned.task, returned.result
        self.entries.append(Entry(job, row, result))
        if returned.is_fault:
            self._faults.append(row.note)
        if not row.weight:
            return None
        assert task and result and result.steps == row.steps_done
        pull = 0 if task.adam or task.compiled else task.mu
        reach = effective_steps(row.steps_done, task.lr, pull, task.momentum)
        return Work(
            row.user, job.samples, result.steps, reach, row.weight, result.loss, row.staleness
        )

    def void(self, end: float) -> None:
        """The run's time is up at `end`, so no step takes this round's work. Of a trip that is
        still under way nothing is known, and one that would have begun later never was."""
        config, entries, self.entries = self._federation.config, self.entries, []
        self.totals.pop("train_loss", None)
        late = {"weight": 0} | OUT_OF_TIME._asdict()
        for entry in entries:
            if round(entry.job.start + awaited(config, entry.row), 6) <= end:
                self.entries.append(entry.changed(late) if entry.row.weight else entry)
            elif entry.job.start < end and not config.algorithm.is_asynchronous:
                unknown = {"steps_done": 0, "seconds": None, "transfer_seconds": None}
                self.entries.append(entry.changed(late | unknown))

    def reject_all(self, note: str) -> None:
        cells = {"weight": 0, "status": "rejected", "note": note}
        self.entries = [e.changed(cells) if e.row.weight else e for e in self.entries]

    def forget_times(self) -> None:
        cells = {"transfer_seconds": None, "start_seconds": None}
        self.entries = [entry.changed(cells) for entry in self.entries]

    def close(self, metrics: dict[str, float], polled_bytes: int) -> Training:
        config = self._federation.config
        down, up = traffic((entry.job for entry in self.entries), self.rows)
        metrics = metrics | {"bytes_down": down + polled_bytes, "bytes_up": up}
        if kept := [(row, result) for _, row, result in self.entries if row.weight and result]:
            losses = math.fsum(row.weight * result.loss for row, result in kept)
            metrics["train_loss"] = losses / sum(row.weight for row, _ in kept)
        gammas = [result.inexactness for _, result in kept if result.inexactness is not None]
        if gammas and config.evaluates(self._number):
            metrics["inexactness"] = fmean(gammas)
        if kept and config.algorithm.is_asynchronous:
            metrics["staleness"] = fmean(row.staleness for row, _ in kept)
        known = {k: v for k, v in (metrics | self.totals).items() if v is not None}
        return Training(self.rows, known, self._faults, notes=self.notes)
