"""Classification, with accuracy, balanced accuracy and a ROC AUC that can be pooled over users."""

import math
from collections import Counter
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.auc import BINS, MAX_CURVES, exact_auc, histogram, pooled_auc
from fedpace.common.tasks.base import Array, Pooled, Task
from fedpace.common.tasks.metrics import Metric


class Classification(Task):
    """The task of predicting one class for each sample, trained by cross-entropy."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._curves = schema, 1 if schema.classes == 2 else schema.classes
        auc = ("auc",) if 1 < schema.classes <= MAX_CURVES else ()
        self.metrics: tuple[str, ...] = ("accuracy", "balanced_accuracy", *auc, "loss")
        self.baseline_loss: float | None = math.log(max(2, schema.classes))

    @override
    def summarise(self, labels: Array) -> LabelStats:
        classes, counts = np.unique(labels, return_counts=True)
        by_class = dict(zip(classes.tolist(), counts.tolist(), strict=True))
        return LabelStats(samples=len(labels), counts=by_class)

    @override
    def baseline_prediction(self, summaries: list[LabelStats]) -> float | None:
        counts = sum((Counter(summary.counts) for summary in summaries), Counter[int]())
        return max(sorted(counts), key=counts.__getitem__, default=None)

    @override
    def needs_outputs(self, metric: str) -> bool:
        return metric in ("balanced_accuracy", "auc")

    @override
    def cells(self, metric: str) -> int:
        return {"auc": 2 * self._curves * BINS, "balanced_accuracy": 2 * self._schema.classes}.get(
            metric, 0
        )

    @override
    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, baseline: float | None
    ) -> tuple[Score, MetricState]:
        if outputs is None:
            return score, MetricState(guessed=int(np.sum(y == baseline)))
        if metric == "auc":
            answers = _membership(odds := _log_odds(outputs), y)
            value, cells = exact_auc(odds, answers), histogram(odds, answers)
        else:
            cells = Counter((2 * y + (outputs.argmax(axis=1) == y)).tolist())
            value = _balanced_accuracy(cells)
        return score.model_copy(update={"value": value}), MetricState(cells=cells)

    @override
    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        logits = outputs.astype(np.float64)
        chosen = logits[np.arange(len(targets)), targets]
        return np.asarray(np.logaddexp.reduce(logits, axis=1) - chosen)

    @override
    def pool(self, metric: Metric, scores: list[Score], state: MetricState) -> Pooled:
        samples = sum(score.samples for score in scores)
        values = {
            "accuracy": sum(score.correct for score in scores) / samples,
            "loss": sum(score.loss_sum for score in scores) / samples,
        }
        if metric.name == "accuracy":
            return Pooled(values, state.guessed / samples, 1 / samples)
        if metric.name == "balanced_accuracy" and (sizes := _class_sizes(state.cells)):
            values[metric.name] = _balanced_accuracy(state.cells)
            return Pooled(values, 1 / len(sizes), 1 / (len(sizes) * min(sizes.values())))
        if metric.name == "auc" and (area := pooled_auc(state.cells, self._curves)):
            values["auc"], values["auc_bound"] = area
            return Pooled(values, 0.5, max(1 / samples, values["auc_bound"]))
        return Pooled(values)

    @override
    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]:
        value = score.loss_sum / score.samples if metric.name == "loss" else score.value
        accuracy = {"accuracy": score.correct / score.samples}
        return accuracy if value is None else accuracy | {metric.name: value}

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        logits, names = outputs.astype(np.float64), self._schema.labels
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        columns = {
            f"probability_{name}": column.tolist()
            for name, column in zip(names, probabilities.T, strict=True)
        }
        return {"prediction": [names[index] for index in outputs.argmax(axis=1)]} | columns

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return {"label": np.array(self._schema.labels, object)[y].tolist()}

    @override
    def flipped(self, y: Array) -> Array:
        return self._schema.classes - 1 - y


def _class_sizes(cells: dict[int, int]) -> dict[int, int]:
    """Count each class's samples. A sample's cell is twice its class, plus 1 if correct."""
    classes = sorted({cell // 2 for cell, count in cells.items() if count})
    return {label: cells.get(2 * label, 0) + cells.get(2 * label + 1, 0) for label in classes}


def _balanced_accuracy(cells: dict[int, int]) -> float:
    recalls = [cells.get(2 * label + 1, 0) / size for label, size in _class_sizes(cells).items()]
    return sum(recalls) / len(recalls)


def _log_odds(logits: Array) -> Array:
    """Return each class's log-odds against the rest. With two classes, only the second's."""
    logits = np.nan_to_num(logits.astype(np.float64))
    if logits.shape[1] == 2:
        return np.diff(logits, axis=1)
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.asarray(logs - np.log(np.maximum(-np.expm1(logs), 1e-300)))


def _membership(odds: Array, y: Array) -> Array:
    return np.asarray(y[:, None] == (np.arange(odds.shape[1]) if odds.shape[1] > 1 else 1))
