"""One run of a study, read from its folder and measured, at its end or at a common cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedpace.common.config.settings import Settings, flatten
from fedpace.common.errors import InputError
from fedpace.common.tasks.metrics import ACCURACY, Metric, column
from fedpace.server.storage import user_table
from fedpace.server.storage.run_record import FILE_NAME, RunRecord
from fedpace.server.storage.tables import LedgerRow, read_ledger, read_rounds
from fedpace.server.storage.user_table import UserRow
from fedpace.studies import measures
from fedpace.studies.measures import COSTS, FINAL_SHARE, Measures
from fedpace.studies.record import Entry, StudyRecord


class ComparisonBasis(NamedTuple):
    """The fleet time or number of trips at which runs with unequal rounds are compared."""

    cost: str
    amount: float
    points: list[float]
    """The amounts at which scores are interpolated and averaged. The first is `amount`."""
    shortest: str | None
    """The arm that sets the amount, if much of another arm's training is left out."""


@dataclass
class Trial:
    """One run of a study with its measures, whether it is finished or not."""

    entry: Entry
    folder: Path
    status: str
    """The status in run.json, "missing" or "damaged"."""
    error: str | None = None
    record: RunRecord | None = None
    history: list[Measures] = field(default_factory=list)
    measures: Measures = field(default_factory=dict)
    resolutions: dict[str, float] = field(default_factory=dict)
    """The smallest step of each measure that moves in steps."""
    by_width: dict[float, float] = field(default_factory=dict)
    """The last test score of each sub-model."""
    is_truncated: bool = False
    """Whether it is measured before its end, so that its final per-user scores do not apply."""

    @classmethod
    def read(cls, entry: Entry, folder: Path, study: StudyRecord) -> Self:
        """Read and measure the run in `folder`."""
        record = RunRecord.read(folder)
        # A run that was killed still has the status "running".
        failed = entry.error and not record.finished
        status = "failed" if failed else record.status
        trial = cls(entry, folder, status, entry.error if failed else record.error, record)
        if record.rounds_done:
            trial._measure(record, study)
        return trial

    @classmethod
    def read_all(cls, folder: Path, study: StudyRecord) -> list[Self]:
        """Read a study's runs, and mark those that are missing or damaged."""
        trials = []
        for entry in study.runs:
            path = folder / entry.folder
            try:
                if (path / FILE_NAME).exists():
                    trial = cls.read(entry, path, study)
                else:
                    trial = cls(entry, path, "failed" if entry.error else "missing", entry.error)
            except InputError as error:
                trial = cls(entry, path, "damaged", str(error))
            trials.append(trial)
        return trials

    @cached_property
    def settings(self) -> Settings:
        """The run's config, by dotted key."""
        if not self.record:
            return {}
        return flatten(self.record.config.model_dump(mode="json")) | self.entry.own_settings

    @property
    def metric(self) -> Metric:
        """The metric that the run is scored by."""
        return self.record.score if self.record else ACCURACY

    @property
    def has_personal_models(self) -> bool:
        """Whether each user is scored with a personal model."""
        return bool(self.record and self.record.config.has_personal_models)

    @property
    def baseline_kind(self) -> str | None:
        """`local` or `central` for a run that is not federated, otherwise None."""
        return self.record.config.algorithm.baseline if self.record else None

    def ledger(self) -> list[LedgerRow]:
        """Read ledger.csv."""
        if not self.record:
            return []
        return read_ledger(self.folder, self.record.rounds_done, self.record.ledger_rows)

    def users(self) -> list[UserRow]:
        """Read users.csv, with the personal models' scores if the run has them."""
        rows = list(user_table.read(self.folder))
        if not self.has_personal_models:
            return rows
        return [
            row._replace(scores={**row.scores, **_personal(row.scores)}) if row.scores else row
            for row in rows
        ]

    def measure_at(self, basis: ComparisonBasis) -> None:
        """Replace the measures with those at the basis's cost.

        Scores are interpolated between evaluations, so evaluating more often is no advantage.
        """
        cost, amount, points, _ = basis
        rows, metric = self.history, self.metric
        if not (self.record and rows) or rows[-1][cost] is None:
            return
        within = [row for row in rows if (row[cost] or 0) <= amount * (1 + 1e-9)]
        self.is_truncated = len(within) < len(rows)
        if not within:
            self.measures = {}
            return
        for name in measures.score_names(metric):
            self.measures[name] = measures.interpolate(rows, cost, name, points)
        if not self.is_truncated:
            return
        ledger, users = self.ledger(), self.users()
        slow = measures.slow_users(users, ledger)
        ledger = [row for row in ledger if row.round <= len(within)]
        self.measures |= {name: within[-1][name] for name in COSTS} | measures.steps(ledger)
        self.measures |= measures.balance(self.record, ledger, users, slow)
        self.measures |= dict.fromkeys(measures.OF_FINAL_MODEL)
        for name in (*measures.group_names(ACCURACY), *measures.group_names(metric)):
            self.measures[name] = measures.interpolate(rows, cost, name, [amount])
        self.measures |= self._to_target(within)[0]

    def _measure(self, record: RunRecord, study: StudyRecord) -> None:
        rounds, metric = read_rounds(self.folder, record.rounds_done), self.metric
        ledger, users = self.ledger(), self.users()
        scored = next((row for row in reversed(rounds) if row.test_samples), None)
        scores = {width: getattr(scored, metric.at_width(width), None) for width in record.widths}
        self.by_width = {width: score for width, score in scores.items() if score is not None}
        if self.has_personal_models:
            self.measures["global_score"] = getattr(rounds[-1], metric.test, None)
            self.measures["untrained_users"] = rounds[-1].personal_untrained
            rounds = [row.model_copy(update=_personal(row.model_dump())) for row in rounds]
        self.history = measures.history(rounds, ledger, metric)
        if self.baseline_kind == "central":
            # It has no devices, so it would win any comparison of these costs.
            self.history = [row | dict.fromkeys(("bytes", "trips")) for row in self.history]
        slow = measures.slow_users(users, ledger)
        costs, intervals = self._to_target(self.history)
        self.measures |= (
            measures.scores(self.history, metric, study.last, study.final_part_only)
            | measures.steps(ledger)
            | measures.group_scores(users, slow, metric)
            | measures.balance(record, ledger, users, slow)
            | measures.privacy(record)
            | {"guess": record.guess}
            | costs
        )
        self.resolutions = measures.resolutions(record, rounds[-1], users, slow, metric) | intervals

    def _to_target(self, rows: list[Measures]) -> tuple[Measures, dict[str, float]]:
        if not (target := self.entry.target):
            return {}, {}
        # A target that stops the run is checked on the same data as the run checked it.
        stops_run = target == self.settings.get("stop.target")
        score = self.metric.validation if stops_run else self.metric.test
        return measures.to_target(rows, target, self.metric, score)


def comparison_basis(trials: list[Trial], evaluations: int) -> ComparisonBasis | None:
    """Return the cost that the shortest run reached, or None if rounds are comparable.

    A run that stopped early on its score does not shorten the others, and keeps that score.
    """
    configs = [trial.record.config for trial in trials if trial.record]
    if not any(c.algorithm.is_asynchronous or c.stop.fleet_seconds for c in configs):
        return None
    # Central training has no devices and makes no trips.
    started = [trial for trial in trials if trial.history and trial.baseline_kind != "central"]
    if not (complete := [trial for trial in started if trial.status == "complete"] or started):
        return None
    timed = all(trial.history[-1]["fleet_seconds"] is not None for trial in complete)
    cost = "fleet_seconds" if timed else "trips"

    def total(trial: Trial) -> float:
        return trial.history[-1][cost] or 0

    full = [trial for trial in complete if trial.record and trial.record.stopped in (None, "time")]
    limiting = min(full, key=total) if full else max(complete, key=total)
    amount = total(limiting)
    earlier = (amount * (1 - FINAL_SHARE * np.arange(1, evaluations) / evaluations)).tolist()
    # A run has no score before its first round has ended.
    first_score = max(trial.history[0][cost] or 0 for trial in complete)
    points = [amount, *(point for point in earlier if point >= first_score)]
    is_short = max(map(total, complete)) > 1.25 * amount
    return ComparisonBasis(cost, amount, points, limiting.entry.arm if is_short else None)


def _personal(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return the personal models' scores under the names of the global model's columns."""
    names = (name for name in cells if name.startswith(("test_", "validation_")))
    return {name: cells.get(column(name, True)) for name in names if name != "test_samples"}
