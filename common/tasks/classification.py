"""Classification, with accuracy, balanced accuracy and a ROC AUC that can be pooled over users."""

import math
from collections import Counter
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.base import Array, Pooled, Task
from fedpace.common.tasks.metrics import Metric

# Beyond this, AUC's histograms would outgrow a message.
MAX_CLASSES_FOR_AUC = 200
# Their bins are uniform in asinh(log-odds / BIN_SCALE), from -BIN_LIMIT to BIN_LIMIT. A bin is
# 0.0006 wide near even odds, and 0.6% of the log-odds far from them.
BINS, BIN_SCALE, BIN_LIMIT = 2048, 0.1, 6.0


class Classification(Task):
    """The task of predicting one class for each sample, trained by cross-entropy."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._curves = schema, 1 if schema.classes == 2 else schema.classes
        auc = ("auc",) if 1 < schema.classes <= MAX_CLASSES_FOR_AUC else ()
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
            odds = _log_odds(outputs)
            value, cells = _exact_auc(odds, y), _auc_histogram(odds, y)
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
        if metric.name == "auc" and (area := _auc_from_histogram(state.cells, self._curves)):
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


def _exact_auc(odds: Array, y: Array) -> float | None:
    """Return the mean one-against-rest AUC of the classes that have positives and negatives."""
    areas = []
    for column, is_positive in zip(odds.T, _membership(odds, y).T, strict=True):
        if 0 < is_positive.sum() < len(y):
            negatives, positives = np.sort(column[~is_positive]), column[is_positive]
            below = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
            areas.append(float(np.mean(list(below))) / len(negatives))
    return float(np.mean(areas)) if areas else None


def _auc_histogram(odds: Array, y: Array) -> Counter[int]:
    """Count the samples by class, by whether they belong to it, and by bin."""
    bins = ((np.arcsinh(odds / BIN_SCALE) / BIN_LIMIT + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
    cells = (2 * np.arange(odds.shape[1]) + _membership(odds, y)) * BINS + bins
    return Counter(cells.ravel().tolist())


def _auc_from_histogram(cells: dict[int, int], classes: int) -> tuple[float, float] | None:
    """Return the AUC and a bound on its error, since a pair in one bin counts as a tie."""
    counts = np.array([cells.get(cell, 0) for cell in range(2 * classes * BINS)], np.float64)
    areas = []
    for negatives, positives in counts.reshape(classes, 2, BINS):
        if pairs := negatives.sum() * positives.sum():
            ties = (positives * negatives).sum() / 2
            areas.append((((positives * negatives.cumsum()).sum() - ties) / pairs, ties / pairs))
    if not areas:
        return None
    area, bound = np.mean(areas, axis=0)
    return float(area), float(bound)


def _membership(odds: Array, y: Array) -> Array:
    return np.asarray(y[:, None] == (np.arange(odds.shape[1]) if odds.shape[1] > 1 else 1))
