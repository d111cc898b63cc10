"""Choosing a dataset's task and a run's metric."""

from fedpace.common.config.sections import Evaluation
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.tasks.base import Task
from fedpace.common.tasks.classification import Classification
from fedpace.common.tasks.metrics import METRICS, CompiledMetric, Metric
from fedpace.common.tasks.multilabel import MultiLabel
from fedpace.common.tasks.multitask import MultiTask
from fedpace.common.tasks.regression import Regression
from fedpace.common.tasks.segmentation import Segmentation


def task_of(schema: Schema) -> Task:
    """Return the task that a dataset's schema describes."""
    match schema.task:
        case "regression" | "multitask":
            return MultiTask(schema) if schema.label_shape else Regression(schema)
        case "multilabel":
            return MultiLabel(schema)
        case "segmentation":
            return Segmentation(schema)
    return Classification(schema)


def check_metric(name: str | None, schema: Schema) -> None:
    """Raise InputError if a built-in metric does not apply to the data. Any other name passes,
    since it may be one of the model's compiled metrics."""
    built_in = task_of(schema).metrics
    if name in METRICS and name not in built_in:
        raise InputError(
            f"eval.metric = {name} does not apply to {schema}. Choose from {', '.join(built_in)}."
        )


def metric_for(settings: Evaluation, schema: Schema, compiled: list[CompiledMetric]) -> Metric:
    """Resolve eval.metric among the task's metrics and the model's compiled ones."""
    built_in, custom = task_of(schema).metrics, {each.name: each.rises for each in compiled}
    check_metric(name := settings.metric or built_in[0], schema)
    if name in METRICS:
        return METRICS[name]
    if name not in custom:
        raise InputError(
            f"eval.metric = {name} is not one of the model's metrics. Choose from "
            f"{', '.join([*built_in, *custom])}."
        )
    if (rises := settings.better == "higher" if settings.better else custom[name]) is None:
        raise InputError(
            f"eval.metric = {name}: Keras does not know whether higher or lower is better. Set "
            "eval.better to higher or lower."
        )
    return Metric(name, name, rises)
