"""Several labels for each sample, each a number in its own units or a class of its own list."""

import math
from statistics import fmean
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Column, Schema
from fedpace.common.tasks.base import Array
from fedpace.common.tasks.several import SeveralLabels

# For each label: how many are known, and the sums of their squared and absolute errors.
SUMS = 3


class MultiTask(SeveralLabels):
    """The task of predicting several numbers by the squared error of the scaled ones, and classes
    by cross-entropy. A wrong class counts as an error of 1."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._spans = schema.label_spans
        targets = [target for target, _ in self._spans]
        classes = [index for index, target in enumerate(targets) if target.categories]
        numbers = [index for index, target in enumerate(targets) if not target.categories]
        by_score = {"accuracy": classes, "rmse": numbers, "mae": numbers}
        self._labels_of = {score: labels for score, labels in by_score.items() if labels}
        # The loss comes first, since a mean of errors in different units follows the largest.
        self.metrics, self.sums = ("loss", *self._labels_of), SUMS * len(targets)
        self._columns, self.baseline_loss = len(targets), None
        if schema.target_scaling or "mae" not in self._labels_of:
            self.baseline_loss = fmean(
                math.log(max(2, t.width)) if t.categories else 1 for t in targets
            )

    @override
    def score_names(self, metric: str) -> list[str]:
        own = (self._name(score, i) for score, labels in self._labels_of.items() for i in labels)
        return [*self._labels_of, *own]

    @override
    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        losses = self._label_losses(outputs.astype(np.float64), np.nan_to_num(targets))
        known = ~np.isnan(self._decoded(targets))
        return np.asarray((losses * known).sum(axis=1) / known.sum(axis=1).clip(1))

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        columns = self._shown("prediction", self._decoded(self._values(outputs)))
        for target, span in self._spans:
            if target.categories:
                chances = np.exp(_log_softmax(outputs[:, span].astype(np.float64))).T.tolist()
                columns |= {
                    f"probability_{n}": c for n, c in zip(target.features, chances, strict=True)
                }
        return columns

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return self._shown("label", self._decoded(y))

    @override
    def flipped(self, y: Array) -> Array:
        return np.hstack([y[:, s][:, ::-1] if t.categories else -y[:, s] for t, s in self._spans])

    def _name(self, score: str, label: int) -> str:
        return f"{score}_of_{self._spans[label][0].name}"

    def _shown(self, prefix: str, decoded: Array) -> dict[str, list[Any]]:
        def cell(target: Column, value: float) -> Any:
            if math.isnan(value):
                return None
            return target.categories[int(value)] if target.categories else value

        pairs = zip(self._spans, decoded.T.tolist(), strict=True)
        return {f"{prefix}_{t.name}": [cell(t, v) for v in values] for (t, _), values in pairs}

    def _values(self, outputs: Array) -> Array:
        values, scaling = outputs.astype(np.float64), self.schema.target_scaling
        return scaling.undo(values) if scaling else values

    def _decoded(self, rows: Array) -> Array:
        """Return a column for each label, with its number or the index of its class, or NaN."""
        decoded = rows[:, [span.start for _, span in self._spans]].astype(np.float64)
        for label in self._labels_of.get("accuracy", ()):
            indices = rows[:, self._spans[label][1]].argmax(axis=1)
            decoded[:, label] = np.where(np.isnan(decoded[:, label]), np.nan, indices)
        return decoded

    @override
    @np.errstate(all="ignore")
    def _sums(self, outputs: Array, y: Array) -> list[Array]:
        known, classes = ~np.isnan(true := self._decoded(y)), self._labels_of.get("accuracy", [])
        residuals = np.where(known, self._decoded(self._values(outputs)) - true, 0)
        residuals[:, classes] = residuals[:, classes] != 0
        return [part.sum(axis=0) for part in (known, np.square(residuals), np.abs(residuals))]

    @override
    def _scores(self, sums: Array) -> dict[str, float]:
        counts, found = sums[0], dict[str, float]()
        squared, absolute = sums[1:] / counts.clip(1)
        by_label = {"accuracy": 1 - absolute, "rmse": np.sqrt(np.abs(squared)), "mae": absolute}
        for score, labels in self._labels_of.items():
            if scored := [label for label in labels if counts[label]]:
                found[score] = float(by_label[score][scored].mean())
                found |= {self._name(score, i): float(by_label[score][i]) for i in scored}
        return found

    @override
    def _label_losses(self, outputs: Array, targets: Array) -> Array:
        losses = np.square(outputs - targets)[:, [span.start for _, span in self._spans]]
        for label in self._labels_of.get("accuracy", ()):
            span = self._spans[label][1]
            losses[:, label] = -(targets[:, span] * _log_softmax(outputs[:, span])).sum(axis=1)
        return np.asarray(losses)


def _log_softmax(logits: Array) -> Array:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
