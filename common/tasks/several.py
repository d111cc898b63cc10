"""The base of the tasks in which a sample has several labels, any of which may be missing."""

from abc import abstractmethod

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks import metrics
from fedpace.common.tasks.base import Array, Pooled, Task
from fedpace.common.tasks.metrics import Metric


class SeveralLabels(Task):
    """A task whose scores follow from sums over samples, and so pool exactly over users."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self._columns = schema, schema.classes

    @override
    def summarise(self, labels: Array) -> LabelStats:
        return LabelStats()

    @override
    def baseline_prediction(self, summaries: list[LabelStats]) -> float | None:
        return None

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
        sums = np.asarray(self._sums(outputs, y), np.float64)
        value = self._scores(sums).get(metric, score.value)
        state = MetricState(sums=metrics.exact(sums.ravel()))
        return score.model_copy(update={"value": value}), state

    @override
    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        known = self.schema.is_known(targets)
        losses = self._label_losses(outputs.astype(np.float64), np.where(known, targets, 0))
        totals, counts = (a.reshape(len(a), -1).sum(axis=1) for a in (losses * known, known))
        return np.asarray(totals / counts.clip(1))

    @override
    def pool(self, metric: Metric, scores: list[Score], state: MetricState) -> Pooled:
        samples = sum(score.samples for score in scores)
        values = {"loss": sum(score.loss_sum for score in scores) / samples}
        if len(state.sums) == self.sums:
            values |= self._scores(metrics.rounded(state.sums).reshape(-1, self._columns))
        return Pooled(values, resolution=metric.is_share / samples)

    @override
    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]:
        value = score.loss_sum / score.samples if metric.name == "loss" else score.value
        return {} if value is None else {metric.name: value}

    @abstractmethod
    def _sums(self, outputs: Array, y: Array) -> list[Array]:
        """Return the sums over these samples, each with an entry for every label or class."""

    @abstractmethod
    def _scores(self, sums: Array) -> dict[str, float]:
        """Return the scores that follow from such sums."""

    @abstractmethod
    def _label_losses(self, outputs: Array, targets: Array) -> Array:
        """Return the default loss of each label."""


def f1(hits: Array, errors: Array) -> Array:
    """Return F1, which for masks is called Dice, given the true positives and the false positives
    and negatives together. It is 0 where there are none of these."""
    return np.asarray(2 * hits / np.maximum(2 * hits + errors, 1))
