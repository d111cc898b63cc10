"""A class for each sample, learnt by cross-entropy on logits."""

import math
from collections import Counter
from typing import Any

import numpy as np

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.base import Array, Pooled
from fedpace.common.tasks.metrics import Metric

# Beyond this, AUC's histograms would outgrow a message.
MOST_CLASSES_FOR_AUC = 200


class Classification:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        ranks = ("auc",) if 1 < schema.classes <= MOST_CLASSES_FOR_AUC else ()
        self.metrics: tuple[str, ...] = ("accuracy", "balanced_accuracy", *ranks, "loss")
        self.guessing_loss: float | None = math.log(max(2, schema.classes))

    def summarise(self, labels: Array) -> LabelStats:
        classes, counts = np.unique(labels, return_counts=True)
        found = dict(zip(classes.tolist(), counts.tolist(), strict=True))
        return LabelStats(samples=len(labels), counts=found)

    def best_guess(self, summaries: list[LabelStats]) -> float | None:
        counts = sum((Counter(summary.counts) for summary in summaries), Counter[int]())
        return max(sorted(counts), key=counts.__getitem__, default=None)

    def needs_outputs(self, metric: str) -> bool:
        return metric in ("balanced_accuracy", "auc")

    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, guess: float | None
    ) -> tuple[Score, MetricState]:
        if outputs is None:
            return score, MetricState(guessed=int(np.sum(y == guess)))
        if metric == "auc":
            odds = log_odds(outputs)
            value, cells = exact(odds, y), histogram(odds, y)
        else:
            cells = Counter((2 * y + (outputs.argmax(axis=1) == y)).tolist())
            value = _balanced(cells)
        return score.model_copy(update={"value": value}), MetricState(cells=cells)

    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        logits = outputs.astype(np.float64)
        chosen = logits[np.arange(len(targets)), targets]
        return np.asarray(np.logaddexp.reduce(logits, axis=1) - chosen)

    def pool(self, metric: Metric, scores: list[Score], tally: MetricState) -> Pooled:
        samples = sum(score.samples for score in scores)
        values = {
            "accuracy": sum(score.correct for score in scores) / samples,
            "loss": sum(score.loss_sum for score in scores) / samples,
        }
        if metric.name == "accuracy":
            return Pooled(values, tally.guessed / samples, 1 / samples)
        if metric.name == "balanced_accuracy" and (sizes := _class_sizes(tally.cells)):
            values[metric.name] = _balanced(tally.cells)
            return Pooled(values, 1 / len(sizes), 1 / (len(sizes) * min(sizes.values())))
        curves = 1 if self._schema.classes == 2 else self._schema.classes
        if metric.name == "auc" and (found := from_histogram(tally.cells, curves)):
            values["auc"], values["auc_bound"] = found
            return Pooled(values, 0.5, max(1 / samples, values["auc_bound"]))
        return Pooled(values)

    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]:
        own = score.loss_sum / score.samples if metric.name == "loss" else score.value
        return {"accuracy": score.correct / score.samples} | (
            {} if own is None else {metric.name: own}
        )

    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        logits, names = outputs.astype(np.float64), self._schema.labels
        chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        columns = {
            f"probability_{name}": column.tolist()
            for name, column in zip(names, chances.T, strict=True)
        }
        return {"prediction": [names[number] for number in outputs.argmax(axis=1)]} | columns


def _class_sizes(cells: dict[int, int]) -> dict[int, int]:
    """A cell is twice a sample's class, plus 1 if it was got right."""
    classes = sorted({cell // 2 for cell, count in cells.items() if count})
    return {label: cells.get(2 * label, 0) + cells.get(2 * label + 1, 0) for label in classes}


def _balanced(cells: dict[int, int]) -> float:
    recalls = [cells.get(2 * label + 1, 0) / size for label, size in _class_sizes(cells).items()]
    return sum(recalls) / len(recalls)


BINS = 2048
# Bins are even in asinh(log-odds / FINEST): 0.0006 wide near even odds, and 0.6% of it far out.
FINEST, REACH = 0.1, 6.0


def log_odds(logits: Array) -> Array:
    """Each class's against all the others. With two classes, only the second's."""
    logits = np.nan_to_num(logits.astype(np.float64))
    if logits.shape[1] == 2:
        return np.diff(logits, axis=1)
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.asarray(logs - np.log(np.maximum(-np.expm1(logs), 1e-300)))


def exact(odds: Array, y: Array) -> float | None:
    """The mean over the classes that have samples both in them and outside them."""
    areas = []
    for column, is_positive in zip(odds.T, _membership(odds, y).T, strict=True):
        if 0 < is_positive.sum() < len(y):
            negatives, positives = np.sort(column[~is_positive]), column[is_positive]
            below = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
            areas.append(float(np.mean(list(below))) / len(negatives))
    return float(np.mean(areas)) if areas else None


def histogram(odds: Array, y: Array) -> Counter[int]:
    """Samples by class, by whether they belong to it, and by bin."""
    bins = ((np.arcsinh(odds / FINEST) / REACH + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
    cells = (2 * np.arange(odds.shape[1]) + _membership(odds, y)) * BINS + bins
    return Counter(cells.ravel().tolist())


def from_histogram(cells: dict[int, int], classes: int) -> tuple[float, float] | None:
    """The area, and the most by which it can be off: a pair in one bin counts as a tie."""
    counts = np.array([cells.get(cell, 0) for cell in range(2 * classes * BINS)], np.float64)
    found = []
    for negatives, positives in counts.reshape(classes, 2, BINS):
        if pairs := negatives.sum() * positives.sum():
            doubt = (positives * negatives).sum() / 2
            found.append((((positives * negatives.cumsum()).sum() - doubt) / pairs, doubt / pairs))
    if not found:
        return None
    area, bound = np.mean(found, axis=0)
    return float(area), float(bound)


def _membership(odds: Array, y: Array) -> Array:
    return np.asarray(y[:, None] == (np.arange(odds.shape[1]) if odds.shape[1] > 1 else 1))
