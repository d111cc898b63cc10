"""A model's compiled metrics. Their variables are counters, summed over batches, users and
nodes."""

import math
import re
from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import summarize_error
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.probing import probe_scope, synthetic_samples
from fedpace.common.model.learning.properties import ModelProperties
from fedpace.common.model.weights import Vector
from fedpace.common.tasks.metrics import CompiledMetric, is_taken


class CompiledMetrics:
    """Those of a model's metrics whose counters can be summed, and warnings about the others."""

    def __init__(self) -> None:
        self.descriptions: list[CompiledMetric] = []
        self.warnings: list[str] = []
        self._metrics: list[Any] = []

    @classmethod
    def of(cls, model: Any, properties: ModelProperties, schema: Schema) -> "CompiledMetrics":
        """Collect a model's metrics, testing each on synthetic samples."""
        result = cls()
        if not _flat_metrics(model) and model._compile_metrics is None:
            return result
        try:
            probe = _AdditivityProbe(model, properties, schema)
        except Exception as error:
            result.warnings.append(
                "The model's metrics fail, and are left out. Check that they take the same labels "
                f"as its loss. {summarize_error(error)}"
            )
            return result
        for metric in _flat_metrics(model):
            if problem := probe.problem(metric):
                result.warnings.append(f"The metric {metric.name} is left out: {problem}.")
            else:
                result._add(metric, _output_of(metric, model) if schema.targets else None)
        return result

    @property
    def variables(self) -> list[Any]:
        """The Keras variables of all the metrics, in the order of the counters."""
        return [variable for metric in self._metrics for variable in metric.variables]

    def values(self, counters: Vector) -> dict[str, float]:
        """Compute each metric from a flat vector of summed counters."""
        ends = np.cumsum([math.prod(variable.shape) for variable in self.variables])
        parts = zip(self.variables, np.split(counters, ends[:-1]), strict=True)
        with keras.StatelessScope(
            [(v, part.reshape(v.shape).astype(v.dtype)) for v, part in parts]
        ):
            results = [float(ops.squeeze(metric.result())) for metric in self._metrics]
        return dict(zip((each.name for each in self.descriptions), results, strict=True))

    def _add(self, metric: Any, output: str | None) -> None:
        name = re.sub(r"\W", "_", f"{output}_{metric.name}" if output else metric.name)
        while is_taken(name) or name in (each.name for each in self.descriptions):
            name = f"keras_{name}"
        rises = {"up": True, "down": False}.get(getattr(metric, "_direction", None) or "")
        self.descriptions.append(CompiledMetric(name=name, rises=rises))
        self._metrics.append(metric)


class _AdditivityProbe:
    """The metrics' counters after each of two batches alone, and after both in turn."""

    def __init__(self, model: Any, properties: ModelProperties, schema: Schema) -> None:
        x, y = synthetic_samples(model, schema)

        def update(rows: slice) -> None:
            outputs = wiring.call(model, schema, x[rows])
            if properties.loss == "compute_loss":
                properties.custom_loss(model, schema, (x[rows], y[rows]), outputs, False)
            properties.update_metrics(model, schema, x[rows], y[rows], outputs)

        # Metrics create their variables when they are first used.
        update(slice(None))
        model.reset_metrics()
        self._scopes = []
        for batches in ([slice(2)], [slice(2, None)], [slice(2), slice(2, None)]):
            with probe_scope(model) as scope:
                for rows in batches:
                    update(rows)
            self._scopes.append(scope)

    def problem(self, metric: Any) -> str | None:
        """Return why the metric cannot be pooled over users, or None if it can."""
        if isinstance(result := metric.result(), dict) or math.prod(np.shape(result)) != 1:
            return 'it returns several numbers. Make it return one, as with average="macro"'
        states = [[scope.get_current_value(v) for scope in self._scopes] for v in metric.variables]
        counters = [list(map(ops.convert_to_numpy, s)) for s in states if s[0] is not None]
        if not counters:
            return "nothing updates it in evaluation. Pass it to `compile` in `metrics=`"
        if not all(np.allclose(a + b, both, 1e-2, 1e-6, equal_nan=True) for a, b, both in counters):
            return "its variables cannot be added up over users. Make each a sum over samples"
        return None


def _flat_metrics(model: Any) -> list[Any]:
    metrics = [each for metric in model.metrics for each in getattr(metric, "metrics", [metric])]
    # Keras adds trackers of the loss, and of each output's loss.
    trackers = [getattr(model, "_loss_tracker", None), *getattr(model._compile_loss, "metrics", [])]
    return [metric for metric in metrics if not any(metric is each for each in trackers)]


def _output_of(metric: Any, model: Any) -> str | None:
    """Return the name of the output that a compiled metric is for, if the model has several."""
    lists = getattr(model._compile_metrics, "_flat_metrics", [])
    return next((each.output_name for each in lists if each and metric in each.metrics), None)
