"""A class for each pixel or token, scored by Dice."""

import math
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import NO_LABEL, Schema
from fedpace.common.tasks.base import Array
from fedpace.common.tasks.several import SeveralLabels, f1

BACKGROUNDS = "0", "o", "background", "#000000"


class Segmentation(SeveralLabels):
    """The task of predicting a class at each position of a sample, trained by cross-entropy."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.metrics = ("dice", "accuracy", "loss")
        self.baseline_loss, self.sums = math.log(max(2, schema.classes)), 3 * schema.classes
        self._is_foreground = np.array([name.lower() not in BACKGROUNDS for name in schema.labels])

    @override
    def score_names(self, metric: str) -> list[str]:
        return ["dice", "accuracy"]

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        return {"prediction": self._named(outputs.argmax(axis=-1))}

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return {"label": self._named(y)}

    @override
    def flipped(self, y: Array) -> Array:
        return np.where(y == NO_LABEL, y, self.schema.classes - 1 - y)

    def _named(self, y: Array) -> list[Any]:
        names = [int(name) if name.isdecimal() else name for name in self.schema.labels]
        return list(np.array([*names, None], object)[y].tolist())

    @override
    def _sums(self, outputs: Array, y: Array) -> list[Array]:
        predicted, true = outputs.argmax(axis=-1)[y != NO_LABEL], y[y != NO_LABEL]
        parts = true[predicted == true], true, predicted
        return [np.bincount(part, minlength=self.schema.classes) for part in parts]

    @override
    def _scores(self, sums: Array) -> dict[str, float]:
        hits, true, predicted = sums
        found = {"accuracy": float(hits.sum() / true.sum())} if true.any() else {}
        if (counts := self._is_foreground & (true + predicted > 0)).any():
            found["dice"] = float(f1(hits, true + predicted - 2 * hits)[counts].mean())
        return found

    @override
    def _label_losses(self, outputs: Array, targets: Array) -> Array:
        chosen = np.take_along_axis(outputs, targets[..., None], axis=-1)[..., 0]
        return np.asarray(np.logaddexp.reduce(outputs, axis=-1) - chosen)
