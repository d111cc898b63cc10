"""Holding a run to the code and the initial weights with which it began."""

import hashlib
from pathlib import Path

from common import environment
from common.config.typed_files import read_text
from common.errors import InputError
from common.model.global_model import Blueprint, GlobalModel, ModelMaker
from common.model.identity import ModelId
from common.model.weights import sha256
from common.objective import OWN_OBJECTIVE
from common.own_code import imports_digest
from server.algorithms.part import OWN_ALGORITHM
from server.population import Population
from server.selection.interface import OWN_SELECTOR
from server.storage.run_folder import RunFolder
from server.storage.run_record import RunRecord


class OtherStartError(InputError):
    """The model does not start from what the run started from."""


def pin_own_code(record: RunRecord) -> None:
    config = record.config
    if record.model and config.model.name and ModelId.of(config.model.name) != record.model:
        raise InputError(f"The model {config.model.name} has changed since the run began.")
    algorithm = OWN_ALGORITHM.digest(config.algorithm.name)
    _pin(record, "algorithm_sha256", algorithm, f"algorithm {config.algorithm.name}")
    objective = OWN_OBJECTIVE.digest(config.train.objective)
    _pin(record, "objective_sha256", objective, f"objective {config.train.objective}")
    names = config.model.name, config.algorithm.name, config.train.objective, config.selection.name
    # A replay does without the selector, whose file may be gone.
    if not (record.replay_of and config.selection.is_own):
        _pin(record, "imports_sha256", imports_digest(*names), "module that its own code imports")
    if record.replay_of:
        return
    selector = OWN_SELECTOR.digest(config.selection.name)
    _pin(record, "selector_sha256", selector, f"selector {config.selection.name}")
    if file := config.fleet.trace_file:
        trace = hashlib.sha256(read_text(file).encode()).hexdigest()
        _pin(record, "trace_sha256", trace, f"trace {file}")


def _pin(record: RunRecord, field: str, digest: str | None, subject: str) -> None:
    if getattr(record, field) not in (None, digest):
        raise InputError(f"The {subject} has changed since the run began.")
    setattr(record, field, digest)


def pin_initial_weights(run: RunFolder, population: Population, make_model: ModelMaker) -> None:
    record, model = run.record, population.model
    found = initial_digest(model)
    if record.initial_sha256 is None:
        record.initial_sha256, record.frozen_sha256 = found, model.frozen.sha256
    if record.initial_sha256 == found:
        return
    config, name = record.config, population.model_name
    again = make_model(Blueprint(name, population.schema, config, population.use.engine))
    # Drawn weights may differ for other reasons than a change, and a checkpoint replaces them.
    began = RunRecord.read(Path(record.replay_of)) if record.replay_of else record
    same_machine = (began.cpu, began.versions) == (environment.cpu(), environment.versions())
    repeats = initial_digest(again) == found
    if (
        record.frozen_sha256 != model.frozen.sha256
        or config.model.weights
        or (repeats and same_machine)
    ):
        source = config.model.weights or f"what {name} loads"
        raise OtherStartError(
            f"The initial weights are not those with which the run began. Put {source} back, or "
            "start a new run."
        )
    cause = "on this machine" if repeats else "each time, as nothing seeds them"
    run.notes.add(f"The model's initial weights come out otherwise {cause}, so replay will differ.")


def initial_digest(model: GlobalModel) -> str:
    return sha256(model.frozen.whole(model.initial_weights()))
