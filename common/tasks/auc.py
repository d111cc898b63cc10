"""The area under the ROC curve: exact for one user, and from histograms for many."""

from collections import Counter

import numpy as np

from common.tasks.interface import Array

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
