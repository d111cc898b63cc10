"""One run of a study, read from its folder in whatever state it is in."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from fedpace.common.config.settings import Settings, flatten
from fedpace.common.errors import InputError
from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.report import measures
from fedpace.report.measures import Measures
from fedpace.report.personal_scores import round_as_own, user_as_own
from fedpace.server.storage import user_table
from fedpace.server.storage.run_record import FILE_NAME, RunRecord
from fedpace.server.storage.tables import LedgerRow, read_ledger, read_rounds
from fedpace.server.storage.user_table import UserRow
from fedpace.studies.record import Entry, StudyRecord


@dataclass
class Trial:
    entry: Entry
    folder: Path
    status: str
    """One of run.json's, "missing" or "damaged"."""
    error: str | None = None
    record: RunRecord | None = None
    history: list[Measures] = field(default_factory=list)
    measures: Measures = field(default_factory=dict)
    resolutions: dict[str, float] = field(default_factory=dict)
    """Of those measures that move in steps."""
    ran_on: bool = False
    """Whether it is measured before its end, so that its users' final scores are of no use."""

    @classmethod
    def read(cls, entry: Entry, folder: Path, study: StudyRecord) -> Self:
        record = RunRecord.read(folder)
        # A run that was killed still calls itself running.
        failed = entry.error and not record.finished
        status = "failed" if failed else record.status
        trial = cls(entry, folder, status, entry.error if failed else record.error, record)
        if record.rounds_done:
            trial._measure(record, study)
        return trial

    @classmethod
    def within(cls, parent: Path, entry: Entry, study: StudyRecord) -> Self:
        """One unreadable run does not hide the others."""
        folder = parent / entry.folder
        if not (folder / FILE_NAME).exists():
            return cls(entry, folder, "failed" if entry.error else "missing", entry.error)
        try:
            return cls.read(entry, folder, study)
        except InputError as error:
            return cls(entry, folder, "damaged", str(error))

    @cached_property
    def settings(self) -> Settings:
        if not self.record:
            return {}
        return flatten(self.record.config.model_dump(mode="json")) | self.entry.own_settings

    @property
    def metric(self) -> Metric:
        return self.record.score if self.record else ACCURACY

    @property
    def target_score(self) -> str:
        """A target that stops the run is judged as the run judged it."""
        stops = self.entry.target and self.entry.target == self.settings.get("stop.target")
        return self.metric.validation if stops else self.metric.test

    def ledger(self) -> list[LedgerRow]:
        if not self.record:
            return []
        return read_ledger(self.folder, self.record.rounds_done, self.record.ledger_rows)

    def users(self) -> list[UserRow]:
        rows = user_table.read(self.folder)
        return list(map(user_as_own, rows) if self.has_personal_models else rows)

    @property
    def has_personal_models(self) -> bool:
        return bool(self.record and self.record.config.has_personal_models)

    @property
    def baseline(self) -> str | None:
        """Which of the two it is, if it federates nothing."""
        return self.record.config.algorithm.baseline if self.record else None

    def _measure(self, record: RunRecord, study: StudyRecord) -> None:
        rounds, metric = read_rounds(self.folder, record.rounds_done), self.metric
        ledger, users = self.ledger(), self.users()
        last = rounds[-1]
        rounds = list(map(round_as_own, rounds)) if self.has_personal_models else rounds
        self.history = measures.history(rounds, ledger, metric)
        slow = measures.slow_users(users, ledger)
        self.measures = measures.scores(self.history, metric, study.last, study.final_part_only)
        if self.baseline == "central":
            # It has no devices, so it would win any race.
            self.history = [row | dict.fromkeys(("bytes", "trips")) for row in self.history]
            self.measures |= dict.fromkeys(("bytes", "trips"))
        self.measures |= measures.work(ledger) | measures.groups(users, slow, metric)
        self.measures |= measures.privacy(record) | {"guess": record.guess}
        self.measures |= measures.balance(record, ledger, users, slow)
        self.measures |= measures.worst_tenth(users, metric)
        if self.has_personal_models:
            self.measures["global_score"] = getattr(last, metric.test, None)
            self.measures["untrained_users"] = last.personal_untrained
        self.resolutions = measures.resolutions(record, rounds[-1], users, slow, metric)
        if target := self.entry.target:
            costs, gaps = measures.to_target(self.history, target, metric, self.target_score)
            self.measures |= costs
            self.resolutions |= gaps
