"""Running a study: preparing its data, checking its models, and running the missing runs."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from fedpace.common.config import Config
from fedpace.common.console import err, warn
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.validation import held_out_sizes
from fedpace.common.errors import InputError
from fedpace.common.files import locked_folder
from fedpace.common.model.global_model import MODEL_FILE, WEIGHTS_FILE
from fedpace.common.model.identity import check_kind
from fedpace.common.tasks.registry import check_metric
from fedpace.data_prep.builtin import builtin_dataset
from fedpace.data_prep.files import entries
from fedpace.data_prep.prepare import prepare
from fedpace.runs.pool import Pool
from fedpace.runs.worker import JobResult, RunJob
from fedpace.runs.worker_progress import RunProgress
from fedpace.server.run.resuming import adopt
from fedpace.server.storage import run_record
from fedpace.server.storage.events import check_available, log_finished
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.studies import record
from fedpace.studies.plan import DATA, Plan
from fedpace.studies.record import StudyRecord

# A new study would overwrite these, or be taken for a run.
RESERVED = (record.FILE_NAME, "run.json", "report.html", "summary.csv", "figures", "tables")


def run_study(make_plan: Callable[[], Plan], pool: Pool) -> Plan:
    """Run the study, and return its final plan. A failed run is recorded and stops no other.

    It plans again after each pass, since tuning decides which runs follow.
    """
    plan = make_plan()
    for text in plan.left_out:
        warn(text)
    _run(plan, pool)
    while (plan.awaiting or plan.may_widen) and _titles(tuned := make_plan()) != _titles(plan):
        _run(plan := tuned, pool)
    return plan


def _titles(plan: Plan) -> set[str]:
    return {run.title for run in plan.record.runs}


def _run(plan: Plan, pool: Pool) -> None:
    with _locked(plan.folder):
        _check_place(plan, pool)
        names = plan.unfinished()
        for config in plan.configs.values():
            check_available(config)
        _warn_of_mixed_engines(plan)
        _prepare_data(plan, names)
        check_data(plan, names, pool)
        runtime = Runtime(threads=pool.threads_for(len(names)))
        jobs = [
            RunJob(
                config=plan.configs[name], folder=plan.folder / name, runtime=runtime, resume=True
            )
            for name in names
        ]
        err.print(f"{plan.record.title}\n{work_left(plan)}")
        # Building a model at one seed is enough to find its errors.
        plan.starts.build(job.config.model_copy(update={"seed": 0}) for job in jobs)
        for name, shorter in plan.shorter.items():
            _copy_to_extend(plan.folder / shorter, plan.folder / name, plan.configs[name])
        plan.record.write(plan.folder)
        with RunProgress(jobs) as tracker:
            for job, result in pool.work(jobs, tracker.watch):
                tracker.finish(job, _record_result(plan, job, result))
        for name, config in plan.configs.items():
            if config.log.tensorboard and name not in names:
                log_finished(plan.folder / name, RunRecord.read(plan.folder / name))


def work_left(plan: Plan) -> str:
    """Return a sentence that says how many runs remain."""
    further = f" {len(plan.shorter)} go on from runs with fewer rounds." if plan.shorter else ""
    later = f" {plan.awaiting} more will follow after tuning." if plan.awaiting else ""
    return f"{len(plan.unfinished())} of {len(plan.configs)} runs to do.{further}{later}"


def check_data(plan: Plan, names: list[str], pool: Pool) -> None:
    """Check that those runs' models, metrics and sweeps fit the datasets that exist so far."""
    if not pool.has_data:
        return
    configs = [plan.configs[name] for name in names]
    swept = [plan.configs[name] for name in plan.swept.intersection(names)]
    for path, model, metric in sorted(
        {(c.data.path, c.model.name, c.eval.metric) for c in configs}, key=str
    ):
        if path is None or (Path(path).is_file() or _is_prepared(Path(path))):
            with closing(Dataset.open(Path(path)) if path else builtin_dataset()) as dataset:
                check_kind(model or dataset.schema.default_model, dataset.schema)
                check_metric(metric, dataset.schema)
                if shares := {c.eval.validation for c in swept if c.data.path == path}:
                    _check_held_out(dataset, min(shares))


def _check_place(plan: Plan, pool: Pool) -> None:
    """Refuse to take this machine's data for the sites', or runs on one for runs on the other."""
    if not pool.has_data and any(config.data.path for config in plan.configs.values()):
        raise InputError(
            "The study names data on this machine, and with --nodes the sites bring their own. "
            "Remove data.path and [prepare]."
        )
    for name in (name for name in plan.configs if plan.status(name) != "missing"):
        if (RunRecord.read(plan.folder / name).runtime.on == "server") == pool.has_data:
            flag = "with" if pool.has_data else "without"
            raise InputError(
                f"{plan.folder} holds runs that were trained {flag} --nodes. Do the same again, or "
                "choose another folder."
            )


def _check_held_out(dataset: Dataset, share: float) -> None:
    users = np.arange(len(dataset.users))
    # The first user nearly always has such a sample, which saves reading the rest.
    sizes = ((indices, dataset.statistics(indices).sizes[:, 0]) for indices in (users[:1], users))
    if not any(held_out_sizes(dataset, *each, share, 0).any() for each in sizes):
        raise InputError(
            f"eval.validation = {share} holds out no sample of any user, so nothing could choose "
            "among a sweep's values. Raise it."
        )


def check_unused(folder: Path, also: Iterable[str] = ()) -> None:
    """Refuse a folder that holds files which a new study would overwrite, or any of `also`."""
    if taken := [name for name in (*RESERVED, *also) if (folder / name).exists()]:
        raise InputError(f"{folder} already holds {taken[0]}. Choose another folder.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with locked_folder(folder, "study"):
        if (folder / record.FILE_NAME).exists():
            StudyRecord.read(folder)
        else:
            check_unused(folder)
        yield


def _warn_of_mixed_engines(plan: Plan) -> None:
    engines = {config.train.engine for config in plan.configs.values() if not config.model.weights}
    if len(engines) > 1:
        warn(
            "The runs differ in train.engine, and engines draw different initial weights from the "
            "same seed. Set model.weights to start all runs from the same weights."
        )


def _is_prepared(folder: Path) -> bool:
    return folder.is_dir() and bool(entries(folder))


def _prepare_data(plan: Plan, names: list[str]) -> None:
    needed = set(names)
    for data in dict.fromkeys(run.data for run in plan.record.runs if run.folder in needed):
        if data and not _is_prepared(path := plan.folder / DATA / data):
            preparation = plan.preparations[data]
            err.print(f"Preparing {path}.")
            prepare(preparation.source, path, preparation.options)


def _copy_to_extend(shorter: Path, folder: Path, config: Config) -> None:
    """Copy a shorter run to resume from. The original stays, for the earlier `rounds`."""
    with tempfile.TemporaryDirectory(prefix=".fedpace-", dir=folder.parent) as scratch:
        ignored = shutil.ignore_patterns(MODEL_FILE, WEIGHTS_FILE, *RESERVED[2:])
        with RunFolder(shutil.copytree(shorter, Path(scratch, "run"), ignore=ignored)) as run:
            adopt(run.record, config)
            run.save_record(format=run_record.FORMAT)
        run.path.rename(folder)


def _record_result(plan: Plan, job: RunJob, result: JobResult) -> str:
    """Record a job's error in study.json, and return its line of progress."""
    assert job.folder
    runs = [run for run in plan.record.runs if run.folder == job.folder.name]
    if not result.error:
        return f"{runs[0].title}: complete"
    if plan.status(job.folder.name) == "diverged":
        return f"{runs[0].title}: diverged"
    for run in runs:
        run.error = result.error
    plan.record.write(plan.folder)
    return f"{runs[0].title}: failed. {result.error}"
