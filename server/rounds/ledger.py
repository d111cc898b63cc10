"""Keeping a round's books: a ledger row for each trip, and the totals over them."""

import math
from dataclasses import dataclass

from server.algorithms.part import Work, effective_steps
from server.federation import Federation
from server.rounds.inspection import Returned
from server.storage.tables import LedgerRow
from server.timing.jobs import Job, traffic


@dataclass(frozen=True)
class Training:
    ledger: list[LedgerRow]
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    faults: list[str]
    """Why replies were errors or were rejected."""

    @property
    def kept_any(self) -> bool:
        return any(row.weight for row in self.ledger)

    @property
    def warnings(self) -> list[str]:
        return [f"A user's work was unusable: {fault}" for fault in self.faults]


class Books:
    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._jobs: list[Job] = []
        self._rows: list[LedgerRow] = []
        self._kept: list[Work] = []
        self._inexactness: list[float] = []
        self._faults: list[str] = []

    def enter(self, returned: Returned) -> Work | None:
        """Write its row. Gives its work if, by that row, it counts."""
        config, trip, job = self._federation.config, returned.trip, returned.trip.job
        row = LedgerRow(
            round=job.round,
            user=job.user,
            node=trip.node or self._federation.population.slot_of[job.user].name,
            status=trip.status(config),
            steps_planned=job.steps_planned,
            steps_done=trip.steps,
            weight=job.weight(config.algorithm.weighting, trip.steps) * trip.counts(config),
            seconds=trip.seconds,
            note=trip.failure.note if trip.failure else "",
            transfer_seconds=trip.transfer_seconds,
        )
        self._jobs.append(job)
        self._rows.append(row)
        if returned.is_fault:
            self._faults.append(row.note)
        if not row.weight:
            return None
        task, result = returned.task, returned.result
        assert task and result and result.steps == row.steps_done
        reach = effective_steps(row.steps_done, task.lr, 0 if task.adam else task.mu, task.momentum)
        self._kept.append(Work(row.user, job.samples, result.steps, reach, row.weight, result.loss))
        if result.inexactness is not None:
            self._inexactness.append(result.inexactness)
        return self._kept[-1]

    def close(self, mu: float) -> Training:
        down, up = traffic(self._jobs, self._rows)
        metrics = {"mu": mu, "bytes_down": down, "bytes_up": up}
        if self._kept:
            total = sum(work.weight for work in self._kept)
            metrics["train_loss"] = math.fsum(w.weight * w.loss for w in self._kept) / total
        if self._inexactness:
            metrics["inexactness"] = math.fsum(self._inexactness) / len(self._inexactness)
        if (seconds := self._federation.timing.round_seconds(self._rows)) is not None:
            metrics["fleet_seconds"] = seconds
        return Training(self._rows, metrics, self._faults)
