"""Runs and studies on disk, as tables and plots."""

import os
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fedpace.common.config.settings import Settings
from fedpace.common.console import inert
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import saved_model
from fedpace.common.tasks.metrics import ACCURACY, METRICS
from fedpace.data_prep.options import PrepareOptions
from fedpace.report import page, tidy, verdict
from fedpace.report.analysis import Analysis, Scenario
from fedpace.report.figures import across
from fedpace.report.figures.gallery import gallery
from fedpace.report.figures.plot import LazyFigure, Plot
from fedpace.report.files import write_report
from fedpace.report.table import Table
from fedpace.runs import prediction
from fedpace.server.storage import tables
from fedpace.server.storage.tables import RoundRow


class _Result:
    """A folder as it was when it was loaded."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.path = analysis.folder
        """Its folder."""

    @property
    def verdict(self) -> str:
        """The report's opening words."""
        return inert(str(verdict.of_study(self._analysis)))

    @cached_property
    def summary(self) -> Table:
        """What summary.csv holds."""
        return tidy.summary(self._analysis)

    @cached_property
    def curves(self) -> Table:
        """A row for each evaluation, with the rounds, fleet seconds and bytes so far."""
        return tidy.curves(self._analysis)

    def plots(self, scenario: int | str = 0) -> dict[str, str]:
        """The names that `plot` takes, with their captions."""
        return {name: exhibit.caption for name, exhibit in self._exhibits(scenario).items()}

    def plot(self, name: str | None = None, scenario: int | str = 0) -> Plot:
        """A figure of the report, by default the score's. A scenario is a title or an index."""
        exhibits = self._exhibits(scenario)
        scores = {*METRICS, *(each.metric.name for each in self._analysis.scenarios)}
        name = name or next((each for each in exhibits if each in scores), ACCURACY.name)
        if name not in exhibits:
            raise InputError(f"There is no plot {name!r} here, only: {', '.join(exhibits)}.")
        return exhibits[name].draw()

    def report(self) -> Path:
        """Write what `fedpace report` writes, and give the page's path."""
        return write_report(self._analysis)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return inert(
            f"<{type(self).__name__} in {self.path}: {verdict.of_study(self._analysis).headline}>"
        )

    def _repr_html_(self) -> str:
        return page.fragment(self._analysis)

    def _exhibits(self, scenario: int | str) -> dict[str, LazyFigure]:
        known: dict[int | str, Scenario] = dict(enumerate(self._analysis.scenarios))
        titles = {item.title: item for item in known.values()}
        if not (chosen := known.get(scenario) or titles.get(str(scenario))):
            raise InputError(f"There is no scenario {scenario!r}, only: {list(titles)}.")
        parts = *gallery(chosen).values(), across.exhibits(self._analysis)
        return {exhibit.name: exhibit for part in parts for exhibit in part}


class Run(_Result):
    """What `run` and `load` give for a run."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        (self._trial,) = analysis.trials
        assert self._trial.record
        self.status: str = self._trial.status
        """`running`, `interrupted`, `failed`, `diverged` or `complete`."""
        self.config: Settings = dict(self._trial.settings)
        """Every setting, under its dotted key."""
        self.accuracy = self._trial.measures.get("test_accuracy")
        """At the last evaluation, and of users' own models where they have such."""
        self.metric = self._trial.metric.name
        """The name of the run's score."""
        self.score = self._trial.measures.get(self._trial.metric.test)
        """By `metric`, at the last evaluation."""
        self.model_path = saved_model(self.path)
        """The final model."""
        self.model_sha256 = self._trial.record.model_sha256
        """The digest of its weights."""

    def predict(
        self,
        source: Any,
        *,
        user: object = None,
        shared: bool = False,
        data: str | PathLike[str] | None = None,
        **options: Any,
    ) -> Table:
        """As `fedpace predict`, for anything that `prepare` takes. It loads Keras here."""
        given = {k: os.fspath(v) if isinstance(v, PathLike) else v for k, v in options.items()}
        whose = prediction.Whose(
            None if user is None else str(user), shared, os.fspath(data) if data else None
        )
        return Table(
            prediction.predict(self.path, source, PrepareOptions.model_validate(given), whose)
        )

    @cached_property
    def rounds(self) -> Table:
        """What rounds.csv holds."""
        rows = tables.read_rounds(self.path, len(self._trial.history))
        return Table((row.model_dump() for row in rows), RoundRow.model_fields)

    @cached_property
    def ledger(self) -> Table:
        """What ledger.csv holds."""
        return Table(row.model_dump() for row in self._trial.ledger())

    @cached_property
    def users(self) -> Table:
        """What users.csv holds."""
        return Table(row.cells() for row in self._trial.users())


class Study(_Result):
    """What `study` and `load` give for a study."""

    @property
    def scenarios(self) -> list[str]:
        """Their titles."""
        return [scenario.title for scenario in self._analysis.scenarios]

    @cached_property
    def runs(self) -> Table:
        """A row for each run. `load(study.path / row["folder"])` opens it."""
        return tidy.runs(self._analysis)

    @cached_property
    def differences(self) -> Table:
        """Each arm minus the baseline, for each measure, with its interval."""
        return tidy.differences(self._analysis)

    @cached_property
    def decomposition(self) -> Table:
        """How much of a gain comes from keeping partial work, and how much from mu."""
        return tidy.decomposition(self._analysis)


def load(folder: str | PathLike[str]) -> Run | Study:
    """Open a run's or a study's folder, finished or not. It writes nothing."""
    analysis = Analysis.read(Path(folder).resolve())
    return Run(analysis) if analysis.is_run else Study(analysis)
