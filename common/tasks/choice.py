"""The task of a dataset, and the metric of a run."""

from common.data.schema import Schema
from common.errors import InputError
from common.tasks.classification import Classification
from common.tasks.interface import Task
from common.tasks.metrics import METRICS, Metric
from common.tasks.regression import Regression


def task_of(schema: Schema) -> Task:
    return Regression(schema) if schema.task == "regression" else Classification(schema)


def metric_for(name: str | None, schema: Schema) -> Metric:
    fitting = task_of(schema).metrics
    if name not in (None, *fitting):
        raise InputError(
            f"eval.metric = {name} does not apply to {schema}. Choose from {', '.join(fitting)}."
        )
    return METRICS[name or fitting[0]]
