"""Checking what the nodes brought against the run's record, and writing it down there."""

from common.errors import InputError
from common.tasks.choice import metric_for
from server.local_training import optimizer_keys, settled
from server.personal import personal_layers
from server.population import Population
from server.run.fitness import check_settings
from server.run.remarks import oddities
from server.storage.run_folder import RunFolder
from server.storage.run_record import DatasetRecord, NodeRecord, RunRecord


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
