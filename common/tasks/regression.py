"""Regression, scored in the label's original units."""

import math
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.evaluation import Errors, MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.base import Array, Pooled, Task
from fedpace.common.tasks.metrics import Metric


class Regression(Task):
    """The task of predicting one number for each sample, trained by squared error."""

    def __init__(self, schema: Schema) -> None:
        self._scaling = schema.target_scaling
        self.metrics: tuple[str, ...] = ("rmse", "mae", "loss")
        self.baseline_loss: float | None = 1 if self._scaling else None

    @override
    def summarise(self, labels: Array) -> LabelStats:
        return LabelStats(samples=len(labels), total=math.fsum(labels.data))

    @override
    def baseline_prediction(self, summaries: list[LabelStats]) -> float | None:
        if not (samples := sum(summary.samples for summary in summaries)):
            return None
        # Rounded to float32, so that it does not matter how the users are spread over nodes.
        return float(np.float32(math.fsum(summary.total for summary in summaries) / samples))

    @override
    def needs_outputs(self, metric: str) -> bool:
        return True

    @override
    def cells(self, metric: str) -> int:
        return 0

    @override
    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, baseline: float | None
    ) -> tuple[Score, MetricState]:
        assert outputs is not None
        errors = {"errors": _errors(self._values(outputs), y)}
        errors |= {} if baseline is None else {"guess_errors": _errors(np.float64(baseline), y)}
        return score.model_copy(update=errors), MetricState()

    @override
    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        return np.square(outputs[:, 0].astype(np.float64) - targets)

    @override
    def pool(self, metric: Metric, scores: list[Score], state: MetricState) -> Pooled:
        samples = sum(score.samples for score in scores)
        loss = {"loss": sum(score.loss_sum for score in scores) / samples}
        baseline = _means([score.guess_errors for score in scores], samples)
        return Pooled(loss | _means([s.errors for s in scores], samples), baseline.get(metric.name))

    @override
    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]:
        value = self.pool(metric, [score], MetricState()).values.get(metric.name, score.value)
        return {} if value is None else {metric.name: value}

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        return {"prediction": self._values(outputs).tolist()}

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return {"label": y.tolist()}

    @override
    def flipped(self, y: Array) -> Array:
        return -y

    def _values(self, outputs: Array) -> Array:
        values = outputs[:, 0].astype(np.float64)
        return self._scaling.undo(values) if self._scaling else values


@np.errstate(all="ignore")
def _errors(predicted: Any, y: Array) -> Errors:
    residuals = predicted - y.astype(np.float64)
    return Errors(absolute=np.abs(residuals).sum(), squared=np.square(residuals).sum())


def _means(errors: list[Errors | None], samples: int) -> dict[str, float]:
    known = [each for each in errors if each]
    if len(known) < len(errors):
        return {}
    squared, absolute = sum(e.squared for e in known), sum(e.absolute for e in known)
    return {"rmse": math.sqrt(abs(squared) / samples), "mae": absolute / samples}
