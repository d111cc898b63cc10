"""Noticing rows that follow on from one another, as a time series with no column of times does."""

import numpy as np

from fedpace.data_prep.source import Array, numbered

# Independent rows have a correlation of 0 with their neighbours, and a random walk's nearly 1.
CORRELATION = 0.7
FEWEST_ROWS, FEWEST_VALUES = 50, 20
FEWEST_TESTED, LACKING_SHARE = 5, 0.2
EXAMINED_ROWS, EXAMINED_COLUMNS = 20_000, 64


def times_from_order(x: Array, users: Array | None, classes: Array | None) -> Array | None:
    """Each row's place from 0 to 1 among its user's, if rows are much like their neighbours.

    It goes by uncorrelated combinations of the columns, of which most must be smooth. A table that
    is merely sorted has one such combination.
    """
    owners = np.zeros(len(x), np.intp) if users is None else numbered(users)
    runs = owners if classes is None else owners * (classes.max() + 1) + classes
    order = np.argsort(runs, kind="stable")[:EXAMINED_ROWS]
    flat = x.reshape(len(x), -1)[:, :EXAMINED_COLUMNS]
    if not _is_smooth(flat[order], numbered(runs[order])):
        return None
    # In a table that is sorted by class, the last rows would all be of one.
    is_sorted = classes is not None and _changes(runs, owners) < 2 * len(np.unique(runs))
    return _places(numbered(runs) if is_sorted else owners)


def times_within_classes(
    times: Array, users: Array | None, classes: Array, trained: float
) -> Array | None:
    """Each row's place from 0 to 1 among its user's of its class, if the latest rows would lack
    much of the data's classes. That is so where activities were recorded one after another."""
    owners = np.zeros(len(times), np.intp) if users is None else numbered(users)
    order = np.argsort(times, kind="stable")
    places, counts = np.empty(len(times)), np.bincount(classes)
    latest = classes[order][_places(owners[order]) > trained]
    lacking = (np.bincount(latest, minlength=len(counts)) == 0) & (
        counts * (1 - trained) >= FEWEST_TESTED
    )
    if counts[lacking].sum() < LACKING_SHARE * len(times):
        return None
    places[order] = _places(numbered((owners * len(counts) + classes)[order]))
    return places


def _is_smooth(x: Array, runs: Array) -> bool:
    varied = [column for column in x.T if len(np.unique(column)) > FEWEST_VALUES]
    if len(varied) < 2:
        return False
    values = np.stack(varied, axis=1, dtype=np.float64)
    known = np.isfinite(values).all(axis=1)
    values, runs = values[known], runs[known]
    neighbours, sizes = runs[1:] == runs[:-1], np.bincount(runs)
    if neighbours.sum() < max(FEWEST_ROWS, 2 * len(varied)):
        return False
    for column in values.T:
        column -= np.bincount(runs, column)[runs] / sizes[runs]
        column /= column.std() or 1
    spreads, axes = np.linalg.eigh(values.T @ values)
    real = spreads > 1e-6 * spreads.max()
    steps = np.diff(values @ (axes[:, real] / np.sqrt(spreads[real])), axis=0)[neighbours]
    # Von Neumann's ratio, which is twice one minus the correlation.
    ratios = np.linalg.eigvalsh(steps.T @ steps)
    smooth = np.count_nonzero(ratios < 2 * (1 - CORRELATION))
    return bool(smooth >= 2 and 2 * smooth > len(ratios))


def _changes(runs: Array, owners: Array) -> int:
    return int(np.count_nonzero(np.diff(runs[np.argsort(owners, kind="stable")])))


def _places(runs: Array) -> Array:
    sizes, places = np.bincount(runs), np.empty(len(runs))
    places[np.argsort(runs, kind="stable")] = np.arange(len(runs))
    return np.asarray((places + 1 - (sizes.cumsum() - sizes)[runs]) / sizes[runs])
