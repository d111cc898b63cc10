"""Giving advice, from the user's settings to the files in the output folder."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedpace.advice import finalists, page, record
from fedpace.advice.conclusion import Conclusion, tuned_values
from fedpace.advice.finalists import Finalist
from fedpace.advice.methods import title_of
from fedpace.advice.problem import Problem, check_searchable, profiling_config
from fedpace.advice.record import AdviceRecord
from fedpace.advice.search import Search
from fedpace.advice.space import Space
from fedpace.advice.time_limit import LimitedPool, OutOfTimeError
from fedpace.advice.trials import RUNNING, Trials
from fedpace.common.config.settings import Settings
from fedpace.common.console import err, note
from fedpace.common.errors import InputError, RunError
from fedpace.common.files import locked_folder
from fedpace.report import wording
from fedpace.report.files import write_report
from fedpace.runs.pool import Pool
from fedpace.runs.starts import InitialWeights
from fedpace.studies import runner
from fedpace.studies.analysis import Analysis, Scenario
from fedpace.studies.plan import Plan
from fedpace.studies.trial import Trial

FINALISTS = "finalists"
# The share of a time limit after which the search gives way to the finalists' runs.
SEARCH_SHARE = 0.6


@dataclass(frozen=True)
class Options:
    """How to search, apart from the settings of the runs."""

    minutes: float | None
    seeds: int
    cohort: int | None
    public_data: bool

    def __post_init__(self) -> None:
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InputError(f"minutes = {self.minutes} must be a number above 0.")
        if self.seeds < 2:
            raise InputError(f"seeds = {self.seeds} gives no interval. Give at least 2.")
        if self.cohort is not None and self.cohort < 1:
            raise InputError(f"cohort = {self.cohort} must be at least 1.")


def advise(settings: Settings, folder: Path, pool: Pool, options: Options) -> Conclusion:
    """Search, run the finalists, and write their files and the report into the folder."""
    given = {key: value for key, value in settings.items() if value not in (None, "")}
    check_searchable(given, options.public_data)
    seconds = options.minutes and 60 * options.minutes
    whole, searching = (
        LimitedPool(pool, seconds),
        LimitedPool(pool, seconds and SEARCH_SHARE * seconds),
    )
    with _opened(folder) as known:
        trials = Trials(folder, known, searching)
        if (question := trials.question(given, options.cohort)) != (known.question or question):
            raise InputError(
                f"{folder} holds advice on other data or settings. Choose another folder."
            )
        search = _search(given, trials, options)
        if not (chosen := finalists.finalists(search)):
            raise RunError(_why_no_winner(search))
        known.question = question
        known.write(folder)
        finalists.write_configs(folder, chosen)
        scenario, is_done = _compare(chosen, folder / FINALISTS, whole, options.seeds)
        conclusion = Conclusion(search, chosen, scenario, not (is_done and search.is_complete))
        page.write_page(folder, conclusion)
        if search.is_complete:
            shutil.rmtree(folder / RUNNING, ignore_errors=True)
    return conclusion


def _search(given: Settings, trials: Trials, options: Options) -> Search:
    try:
        profile = trials.profile(profiling_config(given))
    except OutOfTimeError:
        raise RunError("The model was not built within the time limit. Raise --minutes.") from None
    problem = Problem(given, profile, options.cohort)
    note(problem.budget_sentence)
    search = Search(Space(problem), trials, _show_progress)
    with suppress(OutOfTimeError):
        search.run()
    return search


def _why_no_winner(search: Search) -> str:
    if not search.is_complete:
        return "No trial has a score yet, and the time is up. Raise --minutes, or lower the budget."
    if any(outcome.status == "diverged" for stage in search.stages for outcome in stage.values()):
        return "Every trial diverged. Scale the data, or set train.clip or a lower train.lr."
    return "No user's work arrived within the budget. Raise stop.fleet_seconds or any deadline."


def _show_progress(search: Search) -> None:
    trials, stage = sum(map(len, search.stages)), len(search.stages)
    text = (
        f"[stage {stage} of {len(search.space.problem.shares)}, {wording.count(trials, 'trial')}]"
    )
    for best in search.ranked(search.space.can_win)[:1]:
        config = search.space.config(best)
        assert config
        score = search.space.problem.describe(search.stages[-1][best])
        text += f" best so far: {score} by {title_of(config)}, {tuned_values(search, best)}"
    err.print(text.removesuffix(", "))


def _compare(
    chosen: dict[str, Finalist], folder: Path, pool: Pool, seeds: int
) -> tuple[Scenario | None, bool]:
    """Run the finalists as a study. Return their runs, and whether there was time for all."""
    design, plan, is_done = finalists.design_of(chosen, seeds), None, False
    with suppress(OutOfTimeError):
        plan = fixed = Plan(design, {}, folder, InitialWeights(pool))
        if failed := runner.run_study(lambda: fixed, pool).unfinished():
            errors = (run.error for run in plan.record.runs if run.folder in failed)
            raise RunError(f"A finalist failed. {next(errors)}\nThe same command tries it again.")
        is_done = True
    if not plan or len(plan.unfinished()) == len(plan.configs):
        return None, False
    analysis = Analysis(folder, plan.record, Trial.read_all(folder, plan.record), is_run=False)
    write_report(analysis)
    return analysis.scenarios[0], is_done


@contextmanager
def _opened(folder: Path) -> Iterator[AdviceRecord]:
    """Lock the folder and yield its record. A new folder is removed if it stays empty."""
    with locked_folder(folder, "advice"):
        if (folder / record.FILE_NAME).exists():
            yield AdviceRecord.read(folder)
            return
        runner.check_unused(folder, (*finalists.FILES, page.TRIALS, FINALISTS, RUNNING))
        # Written at once, so that the folder is known as this command's however it stops.
        (known := AdviceRecord()).write(folder)
        try:
            yield known
        except InputError:
            if not known.outcomes:
                shutil.rmtree(folder / RUNNING, ignore_errors=True)
                (folder / record.FILE_NAME).unlink()
            raise
