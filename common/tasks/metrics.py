"""Metrics' columns, direction and format, and exact sums of compiled metrics' counters."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from fedpace.common.model.weights import Vector

PERCENTILES = (10, 50, 90)
# The metrics for which a node sends histograms of its samples' scores.
AUCS = "auc", "micro_auc"


@dataclass(frozen=True)
class Metric:
    """A score by which a run is judged."""

    name: str
    title: str
    rises: bool
    """Whether higher is better."""
    is_share: bool = False
    """Whether it lies between 0 and 1."""
    as_percent: bool = False

    @property
    def test(self) -> str:
        """The name of its column for the test split."""
        return f"test_{self.name}"

    @property
    def validation(self) -> str:
        """The name of its column for the validation split."""
        return f"validation_{self.name}"

    @property
    def percentiles(self) -> tuple[str, ...]:
        """The names of its columns for percentiles over users."""
        return tuple(f"{self.test}_p{percent}" for percent in PERCENTILES)

    @property
    def groups(self) -> tuple[str, str]:
        """The names of its columns for a fleet's slow users and for the rest."""
        return f"{self.test}_slow", f"{self.test}_rest"

    def at_width(self, width: float) -> str:
        """Return the name of its column for the sub-model of that width."""
        return f"{self.test}_width_{width:g}"

    def pooled(self, users: Iterable[tuple[float | None, int]]) -> float | None:
        """Combine users' (score, sample count) pairs. For AUC, F1 and the like this is a
        weighted mean of the users' scores, not the score of their pooled samples."""
        power = 2 if self.name == "rmse" else 1
        known = [(v**power, n) for v, n in users if v is not None and abs(v) < 1e100]
        return math.pow(fmean(*zip(*known, strict=True)), 1 / power) if known else None

    def merit(self, value: float) -> float:
        """Return a score or a difference with the sign that makes higher better."""
        return value if self.rises else -value

    def reaches(self, value: float | None, target: float) -> bool:
        """Return whether a score is at least as good as the target."""
        return value is not None and self.merit(value) >= self.merit(target)

    def show(self, value: float | None) -> str:
        """Format a score for display."""
        if value is None:
            return "-"
        if self.is_share:
            return f"{value:.1%}" if self.as_percent else f"{value:.3f}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


ACCURACY = Metric("accuracy", "accuracy", rises=True, is_share=True, as_percent=True)
METRICS = {
    metric.name: metric
    for metric in (
        ACCURACY,
        Metric(
            "balanced_accuracy", "balanced accuracy", rises=True, is_share=True, as_percent=True
        ),
        Metric("auc", "AUC", rises=True, is_share=True),
        Metric("micro_auc", "micro AUC", rises=True, is_share=True),
        Metric("micro_f1", "micro F1", rises=True, is_share=True),
        Metric("macro_f1", "macro F1", rises=True, is_share=True),
        Metric("dice", "Dice", rises=True, is_share=True),
        Metric("rmse", "RMSE", rises=False),
        Metric("mae", "MAE", rises=False),
        Metric("loss", "loss", rises=False),
    )
}


class CompiledMetric(BaseModel):
    """A metric that a custom Keras model was compiled with."""

    name: str
    rises: bool | None
    """Whether higher is better, or None if Keras does not know."""


def column(name: str, personal: bool) -> str:
    """Return a score's column name, for the global model or for personal models."""
    return f"personal_{name.removeprefix('test_')}" if personal else name


def is_taken(name: str) -> bool:
    """Return whether a metric of this name could clash with one of fedpace's columns."""
    ends = tuple(f"_p{percent}" for percent in PERCENTILES)
    ends += tuple(f"{known}_{group}" for known in METRICS for group in ("slow", "rest"))
    return name in (*METRICS, "samples", "auc_bound") or name.endswith(ends)


def out_of_range(key: str, value: float | None, metric: str | None) -> str | None:
    """Return a message if a key's value is impossible for the metric, by default accuracy."""
    known = METRICS.get(metric or ACCURACY.name)
    if value is None or value <= 1 or not (known and known.is_share):
        return None
    hint = "" if metric else " For an error such as RMSE, set eval.metric too."
    return f"{key} = {value:g} should be less than or equal to 1, as {known.title} is.{hint}"


# Every float32 is an integer multiple of this, so sums of those integers are exact in any order.
UNIT = 2.0**-149

Exact = list[int | None]
"""Counters in multiples of `UNIT`. None stands for NaN or infinity."""


def exact(counters: Vector) -> Exact:
    """Convert sums of float32 counters to integers without rounding."""
    return [int(value / UNIT) if np.isfinite(value) else None for value in counters.tolist()]


def add(parts: Iterable[Exact]) -> Exact:
    """Sum counters element by element, skipping empty lists."""
    columns = zip(*filter(None, parts), strict=True)
    return [None if None in column else sum(column) for column in columns]


def rounded(total: Exact) -> Vector:
    """Convert exact counters back to floats."""
    return np.array([np.nan if value is None else value * UNIT for value in total])
