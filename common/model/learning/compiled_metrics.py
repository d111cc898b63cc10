"""A model's own metrics. Each keeps counters, which are summed over batches, users and nodes."""

import math
import re
from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import gist
from fedpace.common.model.learning.traits import ModelProperties, trial_samples, trial_scope
from fedpace.common.model.weights import Vector
from fedpace.common.tasks.metrics import CompiledMetric, is_taken


class CompiledMetrics:
    def __init__(self) -> None:
        self.described: list[CompiledMetric] = []
        self.warnings: list[str] = []
        self._metrics: list[Any] = []

    @classmethod
    def of(cls, model: Any, traits: ModelProperties, schema: Schema) -> "CompiledMetrics":
        """Those that can be pooled, with a warning for each of the others."""
        found = cls()
        if not _flat(model) and model._compile_metrics is None:
            return found
        try:
            trials = _Trials(model, traits, schema)
        except Exception as error:
            found.warnings.append(f"The model's metrics fail, and are left out: {gist(error)}")
            return found
        for metric in _flat(model):
            if flaw := trials.flaw(metric):
                found.warnings.append(f"The metric {metric.name} is left out: {flaw}.")
            else:
                found._add(metric)
        return found

    @property
    def variables(self) -> list[Any]:
        return [variable for metric in self._metrics for variable in metric.variables]

    def values(self, counters: Vector) -> dict[str, float]:
        ends = np.cumsum([math.prod(variable.shape) for variable in self.variables])
        parts = zip(self.variables, np.split(counters, ends[:-1]), strict=True)
        with keras.StatelessScope(
            [(v, part.reshape(v.shape).astype(v.dtype)) for v, part in parts]
        ):
            results = [float(ops.squeeze(metric.result())) for metric in self._metrics]
        return dict(zip((each.name for each in self.described), results, strict=True))

    def _add(self, metric: Any) -> None:
        name = re.sub(r"\W", "_", metric.name)
        while is_taken(name) or name in (each.name for each in self.described):
            name = f"keras_{name}"
        rises = {"up": True, "down": False}.get(getattr(metric, "_direction", None) or "")
        self.described.append(CompiledMetric(name=name, rises=rises))
        self._metrics.append(metric)


class _Trials:
    """The metrics' counters after two batches: each on its own, and one after the other."""

    def __init__(self, model: Any, traits: ModelProperties, schema: Schema) -> None:
        x, y = trial_samples(model, schema)

        def update(rows: slice) -> None:
            targets, outputs = traits.targets(y[rows], schema.classes), model(x[rows])
            if traits.loss == "compute_loss":
                traits.own_loss(model, x[rows], targets, outputs, False)
            model.compute_metrics(x[rows], targets, outputs)

        # Metrics make their variables when they are first used.
        update(slice(None))
        model.reset_metrics()
        self._scopes = []
        for batches in ([slice(2)], [slice(2, None)], [slice(2), slice(2, None)]):
            with trial_scope(model) as scope:
                for rows in batches:
                    update(rows)
            self._scopes.append(scope)

    def flaw(self, metric: Any) -> str | None:
        if isinstance(result := metric.result(), dict) or math.prod(np.shape(result)) != 1:
            return 'it gives several numbers. Have it give one, as with average="macro"'
        states = [[scope.get_current_value(v) for scope in self._scopes] for v in metric.variables]
        counted = [list(map(ops.convert_to_numpy, s)) for s in states if s[0] is not None]
        if not counted:
            return "nothing updates it in evaluation"
        if not all(np.allclose(a + b, both, 1e-2, 1e-6, equal_nan=True) for a, b, both in counted):
            return "its variables are not sums over samples, so users' cannot be pooled"
        return None


def _flat(model: Any) -> list[Any]:
    found = [each for metric in model.metrics for each in getattr(metric, "metrics", [metric])]
    return [metric for metric in found if metric is not getattr(model, "_loss_tracker", None)]
