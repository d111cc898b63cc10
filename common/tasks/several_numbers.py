"""Regression of several numbers for each sample, each scored in its own units."""

from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import Schema
from fedpace.common.tasks.base import Array
from fedpace.common.tasks.several import SeveralLabels

ERRORS = "rmse", "mae"


class SeveralNumbers(SeveralLabels):
    """The task of predicting several numbers, trained by the squared error of the scaled ones."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        # The loss comes first, since a mean of errors in different units follows the largest.
        self.metrics = ("loss", *ERRORS)
        self.baseline_loss, self.sums = 1 if schema.target_scaling else None, 3 * schema.classes

    @override
    def score_names(self, metric: str) -> list[str]:
        return [*ERRORS, *(f"{error}_of_{name}" for error in ERRORS for name in self.schema.labels)]

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        return self._columns("prediction", self._values(outputs))

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return self._columns("label", np.where(np.isnan(y), np.array(None), y))

    @override
    def flipped(self, y: Array) -> Array:
        return -y

    def _columns(self, prefix: str, values: Array) -> dict[str, list[Any]]:
        pairs = zip(self.schema.labels, values.T.tolist(), strict=True)
        return {f"{prefix}_{name}": column for name, column in pairs}

    def _values(self, outputs: Array) -> Array:
        values, scaling = outputs.astype(np.float64), self.schema.target_scaling
        return scaling.undo(values) if scaling else values

    @override
    @np.errstate(all="ignore")
    def _sums(self, outputs: Array, y: Array) -> list[Array]:
        known = ~np.isnan(y)
        residuals = np.where(known, self._values(outputs) - y, 0)
        return [part.sum(axis=0) for part in (known, np.square(residuals), np.abs(residuals))]

    @override
    def _scores(self, sums: Array) -> dict[str, float]:
        counts, squared, absolute = sums[:, is_scored := sums[0] > 0]
        names, found = np.array(self.schema.labels, object)[is_scored], dict[str, float]()
        errors = np.sqrt(np.abs(squared) / counts), absolute / counts
        for error, values in zip(ERRORS, errors, strict=True) if len(names) else ():
            found[error] = float(values.mean())
            found |= {f"{error}_of_{n}": v for n, v in zip(names, values.tolist(), strict=True)}
        return found

    @override
    def _label_losses(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(np.square(outputs - targets))
