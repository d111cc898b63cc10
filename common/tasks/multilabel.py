"""Several yes/no labels for each sample, scored by F1 and AUC."""

import math
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.common.data.schema import NO_LABEL, Schema
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.tasks.auc import BINS, MAX_CURVES, exact_auc, histogram, pooled_auc
from fedpace.common.tasks.base import Array, Pooled
from fedpace.common.tasks.metrics import AUCS, Metric
from fedpace.common.tasks.several import SeveralLabels, f1


class MultiLabel(SeveralLabels):
    """The task of saying yes or no to each label, trained by binary cross-entropy."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        aucs = AUCS * (schema.classes <= MAX_CURVES)
        self.metrics = ("micro_f1", "macro_f1", *aucs, "loss")
        self.baseline_loss, self.sums = math.log(2), 2 * schema.classes

    @override
    def score_names(self, metric: str) -> list[str]:
        return ["micro_f1", "macro_f1", *(*AUCS, "auc_bound") * (metric in AUCS)]

    @override
    def cells(self, metric: str) -> int:
        return 2 * self.schema.classes * BINS * (metric in AUCS)

    @override
    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, baseline: float | None
    ) -> tuple[Score, MetricState]:
        score, state = super().assess(metric, score, outputs, y, baseline)
        if metric not in AUCS or outputs is None:
            return score, state
        odds, shape = (
            np.nan_to_num(outputs.astype(np.float64)),
            (-1, 1) if metric == "micro_auc" else y.shape,
        )
        value = exact_auc(odds.reshape(shape), y.reshape(shape))
        state = MetricState(cells=histogram(odds, y), sums=state.sums)
        return score.model_copy(update={"value": value}), state

    @override
    def pool(self, metric: Metric, scores: list[Score], state: MetricState) -> Pooled:
        found = super().pool(metric, scores, state)
        for name in AUCS if metric.name in AUCS else ():
            if area := pooled_auc(state.cells, self.schema.classes, name == "micro_auc"):
                found.values[name] = area.value
                if name == metric.name:
                    found.values["auc_bound"] = area.bound
                    found = Pooled(found.values, 0.5, max(found.resolution, area.bound))
        return found

    @override
    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        probabilities = np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))
        columns = zip(self.schema.labels, probabilities.T.tolist(), strict=True)
        return {"prediction": self._listed(outputs > 0)} | {
            f"probability_{n}": c for n, c in columns
        }

    @override
    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        return {"label": self._listed(y == 1)}

    @override
    def flipped(self, y: Array) -> Array:
        return np.where(y == NO_LABEL, y, 1 - y)

    def _listed(self, applies: Array) -> list[str]:
        names = np.array(self.schema.labels, object)
        return [",".join(names[row]) for row in applies]

    @override
    def _sums(self, outputs: Array, y: Array) -> list[Array]:
        yes = outputs > 0
        return [(yes & (y == 1)).sum(axis=0), ((y != NO_LABEL) & (yes != y)).sum(axis=0)]

    @override
    def _scores(self, sums: Array) -> dict[str, float]:
        return {"micro_f1": float(f1(*sums.sum(axis=1))), "macro_f1": float(f1(*sums).mean())}

    @override
    def _label_losses(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(np.logaddexp(0, outputs) - outputs * targets)
