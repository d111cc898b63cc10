"""Settings that these nodes or their data cannot follow."""

import hashlib
from pathlib import Path

from fedpace.common import environment
from fedpace.common.config.fleet_csv import read_text
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import BuildOptions, GlobalModel, ModelMaker
from fedpace.common.model.identity import ModelId
from fedpace.common.model.weights import sha256
from fedpace.common.objective import CUSTOM_OBJECTIVE
from fedpace.common.plugins import imports_digest
from fedpace.common.tasks.registry import metric_for
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM
from fedpace.server.local_training import optimizer_keys, settled
from fedpace.server.population import Population
from fedpace.server.run.remarks import oddities
from fedpace.server.selection.base import CUSTOM_SELECTOR
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import DatasetRecord, NodeRecord, RunRecord
from fedpace.server.timing.measured import is_measured
from fedpace.server.views import personal_layers


def check_settings(record: RunRecord, population: Population) -> None:
    config, tested = record.config, population.census.sizes[:, 1] > 0
    is_new = not (record.rounds_done or record.replay_of)
    if config.eval.validation and is_new and not population.held_out.any():
        raise InputError(
            f"eval.validation = {config.eval.validation} holds out no sample of any user. Raise it."
        )
    if config.has_personal_models and tested.any() and not population.trains[tested].any():
        raise InputError(
            "No user has both training and test samples, so no model of a user's own could be "
            "scored. Prepare the data with -t sample."
        )
    if config.privacy.secure_aggregation and len(population.trainable) < 2:
        raise InputError("A sum hides nothing of a single user. Secure aggregation needs more.")
    if config.algorithm.baseline == "central":
        if not population.holder_of_all:
            raise InputError("central needs one node that holds every user, and none here does.")
        return
    if config.fleet.clock == "real" and not (population.on_real_devices or record.replay_of):
        raise InputError("fleet.clock = real needs real nodes. Add --on cluster.")
    if record.replay_of:
        return
    measured = is_measured(config, population)
    if config.stop.fleet_seconds and not (measured or config.fleet.members):
        raise InputError(
            "stop.fleet_seconds needs a clock: a fleet such as fleet.name=phones, or real nodes "
            "with no drawn stragglers."
        )
    if measured and config.algorithm.is_asynchronous and config.algorithm.mu_rule == "adaptive":
        raise InputError(
            "An adaptive mu waits for some users' losses after each step, so quick nodes would "
            "wait for slow ones. Use a fixed mu, or a fleet's virtual clock."
        )
    if measured and config.algorithm.is_asynchronous and config.measure.dissimilarity:
        raise InputError(
            "measure.dissimilarity would hold every node up. Run without it, and then add it to "
            "`fedpace replay`."
        )


class OtherStartError(InputError):
    """The model does not start from what the run started from."""


def pin_own_code(record: RunRecord) -> None:
    config = record.config
    if record.model and config.model.name and ModelId.of(config.model.name) != record.model:
        raise InputError(f"The model {config.model.name} has changed since the run began.")
    algorithm = CUSTOM_ALGORITHM.digest(config.algorithm.name)
    _pin(record, "algorithm_sha256", algorithm, f"algorithm {config.algorithm.name}")
    objective = CUSTOM_OBJECTIVE.digest(config.train.objective)
    _pin(record, "objective_sha256", objective, f"objective {config.train.objective}")
    names = config.model.name, config.algorithm.name, config.train.objective, config.selection.name
    # A replay does without the selector, whose file may be gone.
    if not (record.replay_of and config.selection.is_custom):
        _pin(record, "imports_sha256", imports_digest(*names), "module that its own code imports")
    if record.replay_of:
        return
    selector = CUSTOM_SELECTOR.digest(config.selection.name)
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
    again = make_model(BuildOptions(name, population.schema, config, population.use.engine))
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


class OtherDataError(InputError):
    """The nodes' data is not what the run was trained on."""


def register(run: RunFolder, population: Population) -> None:
    """Changes the record in memory only, so a later refusal leaves the folder as it was."""
    record, (train, test) = run.record, population.census.sizes.sum(axis=0).tolist()
    dataset = DatasetRecord(
        fingerprint=population.fingerprint(),
        users=len(population.users),
        train_samples=train,
        test_samples=test,
        classes=population.schema.classes,
        default_model=population.schema.default_model,
        task=population.schema.task,
        user_column=population.slots[0].hello.user_column,
    )
    if record.dataset and record.dataset.fingerprint != dataset.fingerprint:
        remedy = (
            "Give the run's dataset with --data" if record.replay_of else "Put the old data back"
        )
        raise OtherDataError(
            f"This is not the run's data, or it has changed: {_describe(dataset)} now, and "
            f"{_describe(record.dataset)} in the run. {remedy}."
        )
    _check_engines(record, population)
    check_settings(record, population)
    nodes = [
        NodeRecord(
            name=slot.name,
            users=int(slot.dealt.sum()),
            step_rate=slot.hello.step_rate,
            platform=slot.survey.platform,
            arithmetic=slot.survey.arithmetic,
        )
        for slot in population.slots
    ]
    run.notes.add(*oddities(record, population, nodes))
    run.notes.add(*population.model.warnings)
    config = settled(record.config, population.model).with_values(
        model={"name": population.model_name}
    )
    found = {"dataset": dataset, "model": population.use.id, "nodes": nodes}
    found |= {"compiled_metrics": population.model.metrics, "outputs": population.model.outputs}
    found["metric"] = metric_for(config.eval, population.schema, population.model.metrics).name
    found |= {"engine": population.slots[0].survey.engine, "lanes": population.lanes}
    found |= {
        "optimizer_keys": optimizer_keys(population.model),
        "class_weights": population.class_weights,
    }
    layers = personal_layers(config.algorithm, population.model)
    found |= {
        "personal": population.use.personal,
        "personal_layers": [each.name for each in layers],
    }
    run.record = record.model_copy(update=found | {"config": config})


def _check_engines(record: RunRecord, population: Population) -> None:
    """Another engine would give other bytes from here on."""
    engine = record.engine if record.dataset else population.slots[0].survey.engine
    for slot in population.slots:
        if slot.survey.engine != engine:
            raise InputError(
                f"The run trains with {engine}, and the node {slot.name} with "
                f"{slot.survey.engine}. Use the release of fedpace that began the run."
            )


def _describe(dataset: DatasetRecord) -> str:
    return f"{dataset.users} users with fingerprint {dataset.fingerprint[:12]}"
