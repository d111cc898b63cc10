"""Starting a run or a study from Python."""

import os
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedpace.api.live_models import LiveModels
from fedpace.api.results import Run, Study
from fedpace.common.config.settings import (
    CODE_KEYS,
    anchor_paths,
    check_nesting,
    flatten,
    from_file,
    override,
    to_config,
)
from fedpace.common.console import err, warn
from fedpace.common.environment import cores
from fedpace.common.errors import InputError, RunError
from fedpace.common.plugins import Plugin
from fedpace.report.analysis import Analysis
from fedpace.runs.resuming import adopt, other_settings
from fedpace.runs.starts import Starts
from fedpace.runs.worker_pool import RunJob, WorkerPool
from fedpace.runs.worker_progress import Tracker
from fedpace.runtimes.limits import NODE_LIMIT
from fedpace.server.run.checks import pin_custom_code
from fedpace.server.storage import run_record
from fedpace.server.storage.events import log_finished
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.studies import runner
from fedpace.studies.design import Design
from fedpace.studies.plan import Plan

Tables = Mapping[str, Any]
"""Nested as in a TOML file, or with dotted keys."""


def run(
    config: str | PathLike[str] | Tables | None = None,
    overrides: Tables | None = None,
    *,
    out: str | PathLike[str],
    on: Literal["local", "cluster"] = "local",
    nodes: int | None = None,
    slow_nodes: int = 0,
    step_rate: float | None = None,
    resume: bool = False,
) -> Run:
    """As `fedpace run`. With `resume`, a run of these settings in `out` is continued or loaded,
    and taken further if `rounds` is higher. `model.name` may also be a Keras model, or a function
    that builds one.

    A mistake in the settings raises `InputError`, and a run that fails raises `RunError`. One that
    diverges is a result, and is returned.
    """
    runtime = _runtime(on, nodes, slow_nodes, step_rate)
    with LiveModels(folder := Path(out).resolve()) as models:
        if isinstance(config, str | PathLike):
            base = from_file(Path(config))
        else:
            base = _settings(config, models)
        wanted = to_config(override(base, _settings(overrides, models)))
        if (code := Plugin.named(wanted.model.name)) and not code.member:
            wanted = wanted.with_values(model={"name": models.copy_of(code.file)})
        _see_through(RunJob(config=wanted, folder=folder, runtime=runtime, resume=resume), folder)
    return Run(Analysis.read(folder))


def study(
    design: str | PathLike[str] | Tables,
    overrides: Tables | None = None,
    *,
    out: str | PathLike[str],
    jobs: int | None = None,
) -> Study:
    """As `fedpace study`, from a file, a shipped study's name or a file's tables.

    A second call does only what is missing. Failed runs raise nothing: the result lists them.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs = {jobs} should be at least 1.")
    with LiveModels(folder := Path(out).resolve()) as models, WorkerPool(jobs or cores()) as pool:
        if isinstance(design, Mapping):
            read = Design.of(_plain(design, models), folder.name, Path.cwd(), Path.cwd())
        else:
            read = Design.read(os.fspath(design))
        changes = flatten(_plain(overrides or {}, models))
        plan = runner.carry_out(partial(Plan, read, changes, folder, Starts(pool)), pool)
    result = Study(Analysis.read(plan.folder))
    result.report()
    return result


def _see_through(task: RunJob, folder: Path) -> None:
    if earlier := _record(folder):
        if not task.resume:
            raise InputError(f"{folder} already holds a run. Choose another, or pass resume=True.")
        further = task.config.rounds > earlier.config.rounds
        keys = other_settings(earlier, task.config)
        if keys := [k for k in keys if not (further and k in ("rounds", "train.lr_decay_rounds"))]:
            raise InputError(
                f"{folder} holds a run with other settings ({', '.join(keys)}). Choose another."
            )
        adopt(earlier, task.config)
    if earlier and earlier.finished:
        _check_unchanged(earlier, folder)
    else:
        _train(task, folder)


def _check_unchanged(record: RunRecord, folder: Path) -> None:
    pin_custom_code(record)
    with WorkerPool(1) as pool:
        if Starts(pool).other_than(record, record.config):
            raise InputError(f"{folder} holds a run from other initial weights. Choose another.")
    if record.config.log.tensorboard:
        log_finished(folder, record)


def _train(task: RunJob, folder: Path) -> None:
    err.print(f"Starting in {folder}. Loading the libraries takes a few seconds.")
    with WorkerPool(1) as pool, Tracker([task]) as tracker:
        ((_, outcome),) = pool.work([task], tracker.watch)
    if outcome.bad_input:
        raise InputError(outcome.error)
    ended = _record(folder)
    if not (ended and ended.finished):
        raise RunError(outcome.error)
    # The child's own warnings went to its log.
    for text in filter(None, [*ended.notes, ended.error]):
        warn(text)


def _record(folder: Path) -> RunRecord | None:
    return RunRecord.read(folder) if (folder / run_record.FILE_NAME).exists() else None


def _runtime(on: str, nodes: int | None, slow_nodes: int, step_rate: float | None) -> Runtime:
    if on == "local" and not (nodes or slow_nodes or step_rate):
        return Runtime()
    if on != "cluster":
        raise InputError('on is "local" or "cluster", and only a cluster has nodes to set.')
    nodes = 4 if nodes is None else nodes
    if not (1 <= nodes <= NODE_LIMIT and 0 <= slow_nodes <= nodes):
        raise InputError(f"nodes goes from 1 to {NODE_LIMIT}, and slow_nodes from 0 to nodes.")
    if bool(slow_nodes) != (step_rate is not None and step_rate > 0):
        raise InputError("slow_nodes and a step_rate above 0 go together. Give both or neither.")
    return Runtime(on="cluster", nodes=nodes, slow_nodes=slow_nodes, step_rate=step_rate)


def _settings(tables: Tables | None, models: LiveModels) -> dict[str, Any]:
    return anchor_paths(flatten(_plain(tables or {}, models)), Path.cwd())


def _plain(tables: Tables, models: LiveModels) -> dict[str, Any]:
    """Paths, ranges, tuples, NumPy's values and models become what a TOML file would hold."""

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(name): convert(f"{key}.{name}", each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [convert(key, each) for each in value]
        if isinstance(value, np.ndarray | np.generic | range):
            return np.asarray(value).tolist()
        if value is None or isinstance(value, PathLike | str | int | float):
            return os.fspath(value) if isinstance(value, PathLike) else value
        if key.endswith(".model.name") and callable(value):
            return models.name_of(value)
        is_code = key.endswith(CODE_KEYS)
        way = (
            "Put the class in a file, and give file.py:Class"
            if is_code
            else "Give numbers, text, paths or lists"
        )
        raise InputError(f"{key[1:]}: {value!r} cannot be a setting. {way}.")

    check_nesting(tables)
    plain: dict[str, Any] = convert("", tables)
    return plain
