"""A ROC AUC that can be pooled over users, from histograms of the scores."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from fedpace.common.tasks.base import Array

# Beyond this, the histograms would outgrow a message.
MAX_CURVES = 200
# Their bins are uniform in asinh(log-odds / BIN_SCALE), from -BIN_LIMIT to BIN_LIMIT. A bin is
# 0.0006 wide near even odds, and 0.6% of the log-odds far from them.
BINS, BIN_SCALE, BIN_LIMIT = 2048, 0.1, 6.0


class Area(NamedTuple):
    """An AUC, and a bound on its error, since a pair of samples in one bin counts as a tie."""

    value: float
    bound: float


def exact_auc(odds: Array, answers: Array) -> float | None:
    """Return the mean AUC of the columns that have both a yes (1) and a no (0)."""
    areas = []
    for column, answer in zip(odds.T, answers.T, strict=True):
        negatives, positives = np.sort(column[answer == 0]), column[answer == 1]
        if len(negatives) and len(positives):
            below = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
            areas.append(float(np.mean(list(below))) / len(negatives))
    return float(np.mean(areas)) if areas else None


def histogram(odds: Array, answers: Array) -> Counter[int]:
    """Count the samples by column, by answer and by bin. A negative answer is missing."""
    bins = ((np.arcsinh(odds / BIN_SCALE) / BIN_LIMIT + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
    cells = (2 * np.arange(odds.shape[1]) + answers) * BINS + bins
    return Counter(cells[answers >= 0].tolist())


def pooled_auc(cells: dict[int, int], curves: int, is_micro: bool = False) -> Area | None:
    """Return the mean AUC of a histogram's columns, or that of all of them as one."""
    counts = np.zeros(2 * curves * BINS)
    inside = {cell: count for cell, count in cells.items() if 0 <= cell < len(counts)}
    counts[list(inside)] = list(inside.values())
    by_column, areas = counts.reshape(curves, 2, BINS), []
    for negatives, positives in by_column.sum(axis=0, keepdims=True) if is_micro else by_column:
        if pairs := negatives.sum() * positives.sum():
            ties = (positives * negatives).sum() / 2
            areas.append((((positives * negatives.cumsum()).sum() - ties) / pairs, ties / pairs))
    return Area(*np.mean(areas, axis=0).tolist()) if areas else None
