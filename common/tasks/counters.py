"""Compiled metrics' counters as integers, whose sum is the same however users are grouped."""

from collections.abc import Iterable

import numpy as np

from common.model.weights import Vector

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
