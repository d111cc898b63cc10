"""Giving advice, from the user's settings to the files in the output folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedpace.advice import finalists, page, record
from fedpace.advice.conclusion import Conclusion, tuned_values
from fedpace.advice.finalists import Finalist
from fedpace.advice.methods import title_of
from fedpace.advice.problem import Problem, check_searchable, profiling_config
from fedpace.advice.record import AdviceRecord
from fedpace.advice.search import SHARES, Search
from fedpace.advice.space import Space
from fedpace.advice.time_limit import LimitedPool, OutOfTimeError
from fedpace.advice.trials import RUNNING, Trials
from fedpace.common.config.settings import Settings
from fedpace.common.console import err, note
from fedpace.common.errors import InputError, RunError
from fedpace.common.files import lock_folder
from fedpace.report import wording
from fedpace.report.files import write_report
from fedpace.runs.pool import Pool
from fedpace.runs.starts import InitialWeights
from fedpace.studies import record as study_record
from fedpace.studies import runner
from fedpace.studies.analysis import Analysis, Scenario
from fedpace.studies.plan import Plan

FINALISTS = "finalists"
# The share of a time limit after which the search gives way to the finalists' runs.
SEARCH_SHARE = 0.6


class Options(NamedTuple):
    """How to search, apart from the settings of the runs."""

    minutes: float | None
    seeds: int
    cohort: int | None
    public_data: bool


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
        search = _search(given, Trials(folder, known, searching), options)
        if not (chosen := finalists.finalists(search)):
            raise RunError(
                "Every trial diverged. Scale the data, or set train.clip or a lower train.lr."
                if search.is_complete
                else "No trial ended within the time limit. Raise it, or lower the budget."
            )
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
        raise RunError("The model was not built within the time limit. Raise it.") from None
    problem = Problem(given, profile, options.cohort)
    note(problem.budget_sentence)
    search = Search(Space(problem), trials, _show_progress)
    with suppress(OutOfTimeError):
        search.run()
    return search


def _show_progress(search: Search) -> None:
    trials, stage = sum(map(len, search.stages)), len(search.stages)
    text = f"[stage {stage} of {len(SHARES)}, {wording.count(trials, 'trial')}]"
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
    make_plan = partial(Plan, finalists.design_of(chosen, seeds), {}, folder, InitialWeights(pool))
    try:
        if failed := runner.run_study(make_plan, pool).unfinished():
            raise RunError(f"{len(failed)} run(s) failed. The same command tries them again.")
        is_done = True
    except OutOfTimeError:
        is_done = False
    if not (folder / study_record.FILE_NAME).exists():
        return None, False
    analysis = Analysis.read(folder)
    write_report(analysis)
    return analysis.scenarios[0], is_done


@contextmanager
def _opened(folder: Path) -> Iterator[AdviceRecord]:
    """Lock the folder and yield its record. A new folder is removed if it stays empty."""
    is_new = not folder.exists()
    handle = lock_folder(folder, "advice", create=True)
    try:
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
    finally:
        os.close(handle)
        if is_new:
            with suppress(OSError):
                folder.rmdir()
