"""Advice as an object."""

from pathlib import Path

from fedpace.advice.adviser import FINALISTS
from fedpace.advice.conclusion import Conclusion
from fedpace.advice.finalists import BEST
from fedpace.api.results import Study
from fedpace.common.config.settings import Settings
from fedpace.common.console import inert
from fedpace.report.table import Table
from fedpace.studies.analysis import Analysis


class Advice:
    """How to train, as `advise` returns it."""

    def __init__(self, folder: Path, conclusion: Conclusion) -> None:
        self._headline = conclusion.verdict.headline
        self.path = folder
        """The folder that holds best.toml and report.html."""
        self.best: Settings = dict(conclusion.finalists[BEST].settings)
        """The settings in best.toml, by dotted key. `run` takes them as they are."""
        self.verdict = inert(str(conclusion.verdict))
        """The conclusion that the report opens with."""
        self.is_complete = not conclusion.is_cut_short
        """Whether everything ran within the time limit."""
        self.trials: Table = conclusion.trials
        """The rows of trials.csv, with each trial's settings and validation score."""
        self.finalists = Study(Analysis.read(folder / FINALISTS)) if conclusion.scenario else None
        """The `Study` of the finalists at fresh seeds, or None if there was no time for it."""

    def __repr__(self) -> str:
        return inert(f"<Advice in {self.path}: {self._headline}>")
