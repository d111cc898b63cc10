"""The scores that a run can go by: their columns, which way is better and how they are shown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from fedpace.common.model.weights import Vector

PERCENTILES = (10, 50, 90)


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    rises: bool
    """Whether higher is better."""
    is_share: bool = False
    """From 0 to 1."""
    as_percent: bool = False

    @property
    def test(self) -> str:
        return f"test_{self.name}"

    @property
    def validation(self) -> str:
        return f"validation_{self.name}"

    @property
    def percentiles(self) -> tuple[str, ...]:
        return tuple(f"{self.test}_p{percent}" for percent in PERCENTILES)

    @property
    def groups(self) -> tuple[str, str]:
        """The columns for a fleet's slow users, and for the rest."""
        return f"{self.test}_slow", f"{self.test}_rest"

    def pooled(self, users: Iterable[tuple[float | None, int]]) -> float | None:
        """Of users' scores and samples. For AUC and balanced accuracy it is a mean of the users'
        own, not one over their samples."""
        power = 2 if self.name == "rmse" else 1
        known = [(v**power, n) for v, n in users if v is not None and abs(v) < 1e100]
        return math.pow(fmean(*zip(*known, strict=True)), 1 / power) if known else None

    def merit(self, value: float) -> float:
        """Of a score or of a difference: higher is always better."""
        return value if self.rises else -value

    def reaches(self, value: float | None, target: float) -> bool:
        return value is not None and self.merit(value) >= self.merit(target)

    def show(self, value: float | None) -> str:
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
        Metric("rmse", "RMSE", rises=False),
        Metric("mae", "MAE", rises=False),
        Metric("loss", "loss", rises=False),
    )
}


class CompiledMetric(BaseModel):
    """One that a user's Keras model brings."""

    name: str
    rises: bool | None
    """None where Keras does not know."""


def column(name: str, personal: bool) -> str:
    """That of a score, or of the same for users' own models."""
    return f"personal_{name.removeprefix('test_')}" if personal else name


def is_taken(name: str) -> bool:
    """Whether a column for a metric of this name could clash with one of fedpace's."""
    ends = tuple(f"_p{percent}" for percent in PERCENTILES)
    ends += tuple(f"{known}_{group}" for known in METRICS for group in ("slow", "rest"))
    return name in (*METRICS, "samples", "auc_bound") or name.endswith(ends)


def out_of_range(key: str, value: float | None, metric: str | None) -> str | None:
    """Why a target cannot be meant. Until a metric is named, it is taken for a share."""
    known = METRICS.get(metric or ACCURACY.name)
    if value is None or value <= 1 or not (known and known.is_share):
        return None
    other = "" if metric else " For an error, set eval.metric too."
    return f"{key} = {value:g} should be less than or equal to 1, as a share is.{other}"


# Every float32 is a whole number of these, and so is any sum of them.
UNIT = 2.0**-149

Exact = list[int | None]
"""None stands for NaN or infinity."""


def exact(counters: Vector) -> Exact:
    return [int(value / UNIT) if np.isfinite(value) else None for value in counters.tolist()]


def add(parts: Iterable[Exact]) -> Exact:
    columns = zip(*filter(None, parts), strict=True)
    return [None if None in column else sum(column) for column in columns]


def rounded(total: Exact) -> Vector:
    return np.array([np.nan if value is None else value * UNIT for value in total])
