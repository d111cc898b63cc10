"""The task of a dataset, and the metric of a run."""

from fedpace.common.config.sections import Evaluation
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.tasks.base import Task
from fedpace.common.tasks.classification import Classification
from fedpace.common.tasks.metrics import METRICS, CompiledMetric, Metric
from fedpace.common.tasks.regression import Regression


def task_of(schema: Schema) -> Task:
    return Regression(schema) if schema.task == "regression" else Classification(schema)


def check_metric(name: str | None, schema: Schema) -> None:
    """As far as that can be done without the model, whose own metrics may have any other name."""
    fitting = task_of(schema).metrics
    if name in METRICS and name not in fitting:
        raise InputError(
            f"eval.metric = {name} does not apply to {schema}. Choose from {', '.join(fitting)}."
        )


def metric_for(settings: Evaluation, schema: Schema, compiled: list[CompiledMetric]) -> Metric:
    fitting, own = task_of(schema).metrics, {each.name: each.rises for each in compiled}
    check_metric(name := settings.metric or fitting[0], schema)
    if name in METRICS:
        return METRICS[name]
    if name not in own:
        raise InputError(
            f"eval.metric = {name} is not one of the model's metrics. Choose from "
            f"{', '.join([*fitting, *own])}."
        )
    if (rises := settings.better == "higher" if settings.better else own[name]) is None:
        raise InputError(
            f"Keras does not know which way {name} is better. Set eval.better to higher or lower."
        )
    return Metric(name, name, rises)
