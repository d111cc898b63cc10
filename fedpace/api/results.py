"""Loading runs and studies as objects with tables and plots."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fedpace.api.data import prepare_options
from fedpace.common.config.settings import Settings
from fedpace.common.console import inert
from fedpace.common.errors import InputError
from fedpace.common.model.backends import load_backend, loaded_backend
from fedpace.common.model.global_model import saved_model
from fedpace.common.tasks.metrics import ACCURACY, METRICS
from fedpace.report import page, tidy, verdict
from fedpace.report.figures import across
from fedpace.report.figures.gallery import gallery
from fedpace.report.figures.plot import LazyFigure, Plot
from fedpace.report.files import write_report
from fedpace.report.table import Table
from fedpace.runs import prediction
from fedpace.server.storage import tables
from fedpace.server.storage.tables import RoundRow
from fedpace.studies.analysis import Analysis, Scenario


class _Result:
    """A snapshot of a run's or a study's folder."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.path = analysis.folder
        """The folder that it was loaded from."""

    @property
    def verdict(self) -> str:
        """The conclusion that the report opens with."""
        return inert(str(verdict.of_study(self._analysis)))

    @cached_property
    def summary(self) -> Table:
        """The rows of summary.csv, as a table."""
        return tidy.summary(self._analysis)

    @cached_property
    def curves(self) -> Table:
        """A table of every evaluation, with the rounds, fleet seconds and bytes so far."""
        return tidy.curves(self._analysis)

    def plots(self, scenario: int | str = 0) -> dict[str, str]:
        """Return the names that `plot` accepts, each with its caption."""
        return {name: figure.caption for name, figure in self._figures(scenario).items()}

    def plot(self, name: str | None = None, scenario: int | str = 0) -> Plot:
        """Draw a report figure, by default the metric's. `scenario` is a title or an index."""
        figures = self._figures(scenario)
        scores = {*METRICS, *(each.metric.name for each in self._analysis.scenarios)}
        name = name or next((each for each in figures if each in scores), ACCURACY.name)
        if name not in figures:
            raise InputError(f"There is no plot {name!r}. Choose one of: {', '.join(figures)}.")
        return figures[name].draw()

    def report(self) -> Path:
        """Write the report, as `fedpace report` does, and return the path of its page."""
        return write_report(self._analysis)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return inert(
            f"<{type(self).__name__} in {self.path}: {verdict.of_study(self._analysis).headline}>"
        )

    def _repr_html_(self) -> str:
        return page.fragment(self._analysis)

    def _figures(self, scenario: int | str) -> dict[str, LazyFigure]:
        known: dict[int | str, Scenario] = dict(enumerate(self._analysis.scenarios))
        titles = {item.title: item for item in known.values()}
        if not (chosen := known.get(scenario) or titles.get(str(scenario))):
            raise InputError(f"There is no scenario {scenario!r}. Choose one of: {list(titles)}.")
        parts = *gallery(chosen).values(), across.figures_of(self._analysis)
        return {figure.name: figure for part in parts for figure in part}


class Run(_Result):
    """The results of one run, as `run` and `load` return them."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        (self._trial,) = analysis.trials
        assert self._trial.record
        self.status: str = self._trial.status
        """One of `running`, `interrupted`, `failed`, `diverged` or `complete`."""
        self.config: Settings = dict(self._trial.settings)
        """The run's settings, by dotted key."""
        self.accuracy = self._trial.measures.get("test_accuracy")
        """The test accuracy at the last evaluation, of the personal models if the run has them."""
        self.metric = self._trial.metric.name
        """The name of the metric that the run is scored by."""
        self.score = self._trial.measures.get(self._trial.metric.test)
        """The test value of `metric` at the last evaluation."""
        self.model_path = saved_model(self.path)
        """The path of the final model's file."""
        self.model_sha256 = self._trial.record.model_sha256
        """The SHA-256 digest of the final model's weights."""

    def predict(
        self,
        source: Any,
        *,
        user: object = None,
        shared: bool = False,
        data: str | PathLike[str] | None = None,
        **options: Any,
    ) -> Table:
        """Return a table of predictions, as `fedpace predict` writes them.

        `source` is anything that `prepare` accepts. This loads Keras in the calling process, and
        leaves any GPU visible to it.
        """
        choice = prediction.ModelChoice(
            None if user is None else str(user), shared, os.fspath(data) if data else None
        )
        wanted = prepare_options(options)
        with self._keras_loaded():
            return Table(prediction.predict(self.path, source, wanted, choice))

    def keras_model(self) -> Any:
        """Load the global model as a Keras model, with any pretrained or custom layers."""
        with self._keras_loaded():
            return prediction.keras_model(self.path)

    @contextmanager
    def _keras_loaded(self) -> Iterator[None]:
        # The variables that loading sets are not meant for the caller's other libraries.
        with patch.dict(os.environ):
            load_backend(loaded_backend() or self.config["train.engine"], gpu=True)
            yield

    @cached_property
    def rounds(self) -> Table:
        """The rows of rounds.csv, one for each round."""
        rows = tables.read_rounds(self.path, len(self._trial.history))
        return Table((row.model_dump() for row in rows), RoundRow.model_fields)

    @cached_property
    def ledger(self) -> Table:
        """The rows of ledger.csv, one for each trip."""
        return Table(row.model_dump() for row in self._trial.ledger())

    @cached_property
    def users(self) -> Table:
        """The rows of users.csv, with each user's scores."""
        return Table(row.cells() for row in self._trial.users())


class Study(_Result):
    """The results of a study, as `study` and `load` return them."""

    @property
    def scenarios(self) -> list[str]:
        """The titles of the study's scenarios."""
        return [scenario.title for scenario in self._analysis.scenarios]

    @cached_property
    def runs(self) -> Table:
        """A table with a row for each run. `load(study.path / row["folder"])` opens that run."""
        return tidy.runs(self._analysis)

    @cached_property
    def differences(self) -> Table:
        """A table of each arm's differences from the baseline arm, with confidence intervals."""
        return tidy.differences(self._analysis)

    @cached_property
    def decomposition(self) -> Table:
        """A table that splits a gain between keeping partial work and the proximal term."""
        return tidy.decomposition(self._analysis)


def load(folder: str | PathLike[str]) -> Run | Study:
    """Load the run or the study in a folder, finished or not, without writing to it."""
    analysis = Analysis.read(Path(folder).resolve())
    return Run(analysis) if analysis.is_run else Study(analysis)
