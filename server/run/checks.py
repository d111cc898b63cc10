"""Checks that settings suit the nodes, and that a run keeps its code, data and first weights."""

import hashlib
from operator import attrgetter
from pathlib import Path

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.config.fleet_csv import read_text
from fedpace.common.config.settings import CODE_KEYS
from fedpace.common.console import note
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import BuildOptions, GlobalModel, ModelMaker
from fedpace.common.model.identity import ModelId
from fedpace.common.model.pretrained.files import is_pretrained, locate
from fedpace.common.model.weights import sha256
from fedpace.common.objective import CUSTOM_OBJECTIVE
from fedpace.common.parts import CUSTOM_CLIENT_PART
from fedpace.common.plugins import imported_files, imports_digest
from fedpace.common.protocol.messages import NUMERICS_VERSION
from fedpace.common.tasks.registry import metric_for, task_of
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM
from fedpace.server.assembly import has_wall_clock
from fedpace.server.local_training import check_batch_size, optimizer_keys, personal_layers, settled
from fedpace.server.nodes.restoring import OtherDataError
from fedpace.server.planning.base import CUSTOM_PLANNER
from fedpace.server.population import Population
from fedpace.server.run.diagnostics import setup_warnings
from fedpace.server.selection.base import CUSTOM_SELECTOR
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import DatasetRecord, NodeRecord, RunRecord

_DATA_KEYS = "fingerprint", "sizes_fingerprint", "users", "train_samples", "test_samples"


def check_settings(record: RunRecord, population: Population) -> None:
    """Refuse settings that these nodes, their data or the model cannot follow."""
    config, tested = record.config, population.stats.sizes[:, 1] > 0
    is_new = not (record.rounds_done or record.replay_of)
    if not record.has_trained:
        check_batch_size(config, population.model)
    if config.eval.validation and is_new and not population.held_out.any():
        raise InputError(
            f"eval.validation = {config.eval.validation} holds out no sample of any user. Raise it."
        )
    if config.has_personal_models and tested.any() and not population.trains[tested].any():
        raise InputError(
            "No user has both training and test samples, so no personal model could be "
            "scored. Prepare the data with -t sample."
        )
    if config.privacy.secure_aggregation and len(population.trainable) < 2:
        raise InputError(
            "privacy.secure_aggregation hides nothing, since only one user trains. Add users, or "
            "turn it off."
        )
    if config.algorithm.baseline == "central":
        if not population.holder_of_all:
            raise InputError(
                "algorithm.name=central needs one node that holds every user, and none does. Run "
                "it on one dataset."
            )
        return
    if config.fleet.clock == "real" and not (population.on_real_devices or record.replay_of):
        raise InputError("fleet.clock = real needs real nodes. Add --on cluster.")
    has_clock = record.replay_of or config.fleet.members or has_wall_clock(config, population)
    if config.stop.fleet_seconds and not has_clock:
        raise InputError(
            "stop.fleet_seconds needs a clock: a fleet such as fleet.name=phones, or real nodes "
            "with no drawn stragglers."
        )


class OtherStartError(InputError):
    """The model does not start from the weights that the run started from."""


def allow_corrections(run: RunFolder) -> None:
    """Forget the parts' digests if the run failed before any round, so that they can be mended."""
    record = run.record
    if record.status == "failed" and not (run.has_rounds or record.replay_of):
        record.algorithm_sha256 = record.part_sha256 = record.selector_sha256 = None
        record.objective_sha256 = record.planner_sha256 = record.imports_sha256 = None


def pin_custom_code(record: RunRecord) -> None:
    """Record the digests of the run's custom code and trace, or refuse any that has changed."""
    config = record.config
    if record.model and config.model.name and ModelId.of(config.model.name) != record.model:
        revision = f", whose revision was {record.model_revision}," * bool(record.model_revision)
        raise _changed(f"model {config.model.name}{revision}")
    algorithm = CUSTOM_ALGORITHM.digest(config.algorithm.name)
    _pin(record, "algorithm_sha256", algorithm, f"algorithm {config.algorithm.name}")
    objective = CUSTOM_OBJECTIVE.digest(config.train.objective)
    _pin(record, "objective_sha256", objective, f"objective {config.train.objective}")
    part = CUSTOM_CLIENT_PART.digest(config.train.part)
    _pin(record, "part_sha256", part, f"client part {config.train.part}")
    names = [attrgetter(key)(config) for key in CODE_KEYS]
    # A replay does without the selector and most planners, whose files may be gone.
    if not record.replay_of or config.submodel.rule == "planner":
        planner = CUSTOM_PLANNER.digest(config.train.planner)
        _pin(record, "planner_sha256", planner, f"planner {config.train.planner}")
    if not (record.replay_of and (config.selection.is_custom or config.train.planner)):
        if record.imports_sha256 not in (None, imports := imports_digest(*names)):
            modules = " or ".join(imported_files(*names)) or "that its custom code imported"
            raise _changed(f"module {modules}")
        record.imports_sha256 = imports
    if record.replay_of:
        return
    selector = CUSTOM_SELECTOR.digest(config.selection.name)
    _pin(record, "selector_sha256", selector, f"selector {config.selection.name}")
    if file := config.fleet.trace_file:
        trace = hashlib.sha256(read_text(file).encode()).hexdigest()
        _pin(record, "trace_sha256", trace, f"trace {file}")


def _pin(record: RunRecord, field: str, digest: str | None, subject: str) -> None:
    if getattr(record, field) not in (None, digest):
        raise _changed(subject)
    setattr(record, field, digest)


def _changed(subject: str) -> InputError:
    return InputError(
        f"The {subject} has changed since the run began. Put it back, or start a new run."
    )


def pin_initial_weights(run: RunFolder, population: Population, make_model: ModelMaker) -> None:
    """Record the digest of the initial weights, or refuse others than the run began with."""
    record, model = run.record, population.model
    found = initial_digest(model)
    if record.initial_sha256 is None:
        record.initial_sha256, record.frozen_sha256 = found, model.frozen.sha256
    # Under numerics version 1 nothing counted as frozen.
    record.frozen_sha256 = record.frozen_sha256 or model.frozen.sha256
    if record.initial_sha256 == found:
        return
    config, name = record.config, population.model_name
    again = make_model(BuildOptions(name, population.schema, config, population.spec.engine))
    # Drawn weights may differ for other reasons than a change, and a checkpoint replaces them.
    original = RunRecord.read(Path(record.replay_of)) if record.replay_of else record
    same_machine = (original.cpu, original.versions) == (environment.cpu(), environment.versions())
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
    run.warnings.add(f"The model's initial weights differ {cause}, so replay will differ.")


def _scores(config: Config, schema: Schema) -> list[str]:
    task = task_of(schema)
    return task.score_names(config.eval.metric or task.metrics[0])


def initial_digest(model: GlobalModel) -> str:
    """Return the digest of the full initial model."""
    return sha256(model.frozen.full(model.initial_weights()))


def register(run: RunFolder, population: Population, is_known: bool = False) -> None:
    """Check what the nodes brought against the run's record, unless their data `is_known`, and
    enter it there. Only the record in memory changes, so a later refusal leaves the folder as it
    was."""
    record, (train, test) = run.record, population.stats.sizes.sum(axis=0).tolist()
    dataset = DatasetRecord(
        fingerprint=population.fingerprint(),
        tags={tag.scope: tag.value for shard in population.shards if (tag := shard.setup.tag)},
        users=len(population.users),
        train_samples=train,
        test_samples=test,
        classes=population.schema.classes,
        default_model=population.schema.default_model,
        task=population.schema.task,
        scores=_scores(record.config, population.schema),
        user_column=population.shards[0].info.user_column,
    )
    if not (dataset.fingerprint and (record.dataset or dataset).fingerprint):
        dataset.sizes_fingerprint = population.sizes_fingerprint()
    if record.dataset and not is_known:
        dataset = _checked_against(run, record.dataset, dataset)
    _check_engines(record, population)
    if is_pretrained(population.model_name):
        record.model_revision = record.model_revision or locate(population.model_name).revision
    check_settings(record, population)
    nodes = [
        NodeRecord(
            name=shard.name,
            users=int(shard.assigned.sum()),
            step_rate=shard.info.step_rate,
            width=shard.info.width,
            platform=shard.setup.platform,
            arithmetic=shard.setup.numerics_digest,
            first_round=shard.first_round,
        )
        for shard in population.shards
    ]
    run.warnings.add(*setup_warnings(record, population, nodes))
    run.warnings.add(*population.model.warnings)
    config = settled(record.config, population.model).with_values(
        model={"name": population.model_name}
    )
    found = {"dataset": dataset, "model": population.spec.id, "nodes": nodes}
    found |= {"compiled_metrics": population.model.metrics, "outputs": population.model.outputs}
    found["metric"] = metric_for(config.eval, population.schema, population.model.metrics).name
    # An earlier release's engine stays in the record until its checkpoint has been migrated.
    engine = record.engine if record.rounds_done else population.shards[0].setup.engine
    found |= {"engine": engine, "lanes": population.lanes}
    found |= {
        "optimizer_keys": optimizer_keys(population.model),
        "class_weights": population.class_weights,
    }
    found["widths"] = {width: population.model.structure.cost(width) for width in population.widths}
    layers = personal_layers(config.algorithm, population.model)
    found |= {
        "personal": population.spec.personal,
        "personal_layers": [each.name for each in layers],
    }
    run.record = record.model_copy(update=found | {"config": config})


def _checked_against(run: RunFolder, then: DatasetRecord, now: DatasetRecord) -> DatasetRecord:
    """Refuse data that differs from the run's, and return all that is known of it."""
    pairs = [(getattr(then, key), getattr(now, key)) for key in _DATA_KEYS]
    pairs += [(then.tags.get(scope), value) for scope, value in now.tags.items()]
    if any(a != b for a, b in pairs if a is not None and b is not None):
        is_replay = run.record.replay_of
        remedy = "Give the run's dataset with --data" if is_replay else "Put the old data back"
        raise OtherDataError(
            f"This is not the run's data, or it has changed: {_describe(now)} now, and "
            f"{_describe(then)} in the run. {remedy}."
        )
    has_tags = now.tags and now.tags.keys() <= then.tags.keys()
    if not (has_tags or (then.fingerprint and now.fingerprint)):
        note(
            "Real nodes send no digest that others could check, so only the users' ids and sizes "
            "are known to be the run's."
        )
    known = {"fingerprint": then.fingerprint, "tags": then.tags | now.tags}
    return now.model_copy(update=known)


def _check_engines(record: RunRecord, population: Population) -> None:
    """Refuse a node with another engine or numerics version, which would give other bytes."""
    name = (record.engine if record.dataset else population.shards[0].setup.engine).name
    for shard in population.shards:
        if (shard.setup.engine.name, shard.setup.engine.arithmetic) != (name, NUMERICS_VERSION):
            raise InputError(
                f"The run trains with {name} (numerics version {NUMERICS_VERSION}), and the node "
                f"{shard.name} with {shard.setup.engine}. Install the server's release there."
            )


def _describe(dataset: DatasetRecord) -> str:
    tags = "".join(sorted(dataset.tags.values())).encode()
    digest = dataset.fingerprint or hashlib.sha256(tags).hexdigest()
    return f"{dataset.users} users with fingerprint {digest[:12]}"
