"""Starting a run, a study or a search for advice from Python."""

import os
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedpace.advice import adviser
from fedpace.api.advice import Advice
from fedpace.api.model_files import ModelFiles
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
from fedpace.common.errors import InputError, RunError
from fedpace.common.plugins import Plugin
from fedpace.runs.pools import pool_for
from fedpace.runs.starts import InitialWeights
from fedpace.runs.worker_pool import RunJob, WorkerPool
from fedpace.runs.worker_progress import RunProgress
from fedpace.runtimes.limits import DEFAULT_NODES, NODE_LIMIT
from fedpace.server.run.checks import pin_custom_code
from fedpace.server.run.resuming import adopt, other_settings
from fedpace.server.storage import run_record
from fedpace.server.storage.events import log_finished
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.studies import runner
from fedpace.studies.analysis import Analysis
from fedpace.studies.design import Design
from fedpace.studies.plan import Plan

Tables = Mapping[str, Any]
"""Settings, nested as in a TOML file or with dotted keys."""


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
    """Train one experiment in the folder `out`, as `fedpace run` does, and return its `Run`.

    `config` is a TOML file or a dictionary of settings, and `overrides` replaces some of them.
    `model.name` may also be a Keras model, or a function that builds one. With `resume`, a run with
    these settings in `out` is continued, loaded if it is finished, or extended if `rounds` is
    higher.

    Invalid settings raise `InputError`, and a failed run raises `RunError`. A run that diverges is
    returned like any other.
    """
    runtime = _runtime(on, nodes, slow_nodes, step_rate)
    with ModelFiles(folder := Path(out).resolve()) as models:
        if isinstance(config, str | PathLike):
            base = from_file(Path(config))
        else:
            base = _settings(config, models)
        wanted = to_config(override(base, _settings(overrides, models)))
        if (code := Plugin.named(wanted.model.name)) and not code.member:
            wanted = wanted.with_values(model={"name": models.copy_of(code.file)})
        _train_or_load(RunJob(config=wanted, folder=folder, runtime=runtime, resume=resume), folder)
    return Run(Analysis.read(folder))


def study(
    design: str | PathLike[str] | Tables,
    overrides: Tables | None = None,
    *,
    out: str | PathLike[str],
    jobs: int | None = None,
    ray_address: str | None = None,
) -> Study:
    """Run a study in the folder `out`, as `fedpace study` does, and return its `Study`.

    `design` is a study file, the name of a shipped study, or a dictionary with a study file's
    tables. A second call trains only the missing runs. Failed runs raise no error: the result lists
    them.
    """
    with pool_for(jobs, ray_address) as pool, ModelFiles(folder := Path(out).resolve()) as models:
        if isinstance(design, Mapping):
            parsed = Design.of(_to_toml_values(design, models), folder.name, Path.cwd(), Path.cwd())
        else:
            parsed = Design.read(os.fspath(design))
        changes = flatten(_to_toml_values(overrides or {}, models))
        plan = runner.run_study(partial(Plan, parsed, changes, folder, InitialWeights(pool)), pool)
    result = Study(Analysis.read(plan.folder))
    result.report()
    return result


def advise(
    data: str | PathLike[str],
    settings: str | PathLike[str] | Tables | None = None,
    *,
    out: str | PathLike[str],
    minutes: float | None = None,
    seeds: int = 4,
    cohort: int | None = None,
    public_data: bool = False,
    jobs: int | None = None,
    ray_address: str | None = None,
) -> Advice:
    """Find how to train on a prepared dataset, as `fedpace advise` does, and return the `Advice`.

    `settings` is a TOML file or a dictionary of the keys that stay fixed, as `run` takes them. A
    second call with the same `out` trains only what is missing.
    """
    options = adviser.Options(minutes, seeds, cohort, public_data)
    with pool_for(jobs, ray_address) as pool, ModelFiles(folder := Path(out).resolve()) as models:
        if isinstance(settings, str | PathLike):
            given = from_file(Path(settings))
        elif "data.path" in (given := _settings(settings, models)):
            raise InputError("data and data.path both name the dataset. Leave out data.path.")
        given["data.path"] = str(Path(data).expanduser().resolve())
        return Advice(folder, adviser.advise(given, folder, pool, options))


def _train_or_load(job: RunJob, folder: Path) -> None:
    if earlier := _read_record(folder):
        if not job.resume:
            raise InputError(
                f"{folder} already holds a run. Choose another out, or pass resume=True."
            )
        is_longer = job.config.rounds > earlier.config.rounds
        keys = other_settings(earlier, job.config)
        if keys := [
            k for k in keys if not (is_longer and k in ("rounds", "train.lr_decay_rounds"))
        ]:
            raise InputError(
                f"{folder} holds a run with other settings ({', '.join(keys)}). Choose another out."
            )
        adopt(earlier, job.config)
    if earlier and earlier.finished:
        _check_unchanged(earlier, folder)
    else:
        _train(job, folder)


def _check_unchanged(record: RunRecord, folder: Path) -> None:
    pin_custom_code(record)
    with WorkerPool(1) as pool:
        if InitialWeights(pool).other_than(record, record.config):
            raise InputError(
                f"{folder} holds a run with other initial weights. Choose another out."
            )
    if record.config.log.tensorboard:
        log_finished(folder, record)


def _train(job: RunJob, folder: Path) -> None:
    err.print(f"Starting in {folder}. Loading the libraries takes a few seconds.")
    with WorkerPool(1) as pool, RunProgress([job]) as tracker:
        ((_, result),) = pool.work([job], tracker.watch)
    if result.bad_input:
        raise InputError(result.error)
    record = _read_record(folder)
    if not (record and record.finished):
        raise RunError(result.error)
    # The worker printed its warnings only to its log.
    for text in filter(None, [*record.notes, record.error]):
        warn(text)


def _read_record(folder: Path) -> RunRecord | None:
    return RunRecord.read(folder) if (folder / run_record.FILE_NAME).exists() else None


def _runtime(on: str, nodes: int | None, slow_nodes: int, step_rate: float | None) -> Runtime:
    if on == "local" and not (nodes or slow_nodes or step_rate):
        return Runtime()
    if on != "cluster":
        raise InputError(
            'on must be "local" or "cluster". nodes, slow_nodes and step_rate need "cluster".'
        )
    nodes = DEFAULT_NODES if nodes is None else nodes
    if not (1 <= nodes <= NODE_LIMIT and 0 <= slow_nodes <= nodes):
        raise InputError(f"nodes must be from 1 to {NODE_LIMIT}, and slow_nodes from 0 to nodes.")
    if bool(slow_nodes) != (step_rate is not None and step_rate > 0):
        raise InputError("slow_nodes and a step_rate above 0 go together. Give both or neither.")
    return Runtime(on="cluster", nodes=nodes, slow_nodes=slow_nodes, step_rate=step_rate)


def _settings(tables: Tables | None, models: ModelFiles) -> dict[str, Any]:
    return anchor_paths(flatten(_to_toml_values(tables or {}, models)), Path.cwd())


def _to_toml_values(tables: Tables, models: ModelFiles) -> dict[str, Any]:
    """Convert paths, ranges, tuples, NumPy values and models to what a TOML file can hold."""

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
        remedy = (
            "Put the class in a file, and give file.py:Class"
            if is_code
            else "Give numbers, text, paths or lists"
        )
        raise InputError(f"{key[1:]}: {value!r} cannot be a setting. {remedy}.")

    check_nesting(tables)
    plain: dict[str, Any] = convert("", tables)
    return plain
