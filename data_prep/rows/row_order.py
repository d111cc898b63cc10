"""Detecting a time series that has no time column, from the order of its rows."""

import numpy as np

from fedpace.data_prep.source import Array, numbered, owner_numbers

# Independent rows have a correlation of 0 with their neighbours, and a random walk's nearly 1.
CORRELATION = 0.7
FEWEST_ROWS, FEWEST_VALUES = 50, 20
FEWEST_TESTED, LACKING_SHARE = 5, 0.2
EXAMINED_ROWS, EXAMINED_COLUMNS = 20_000, 64


def times_from_order(x: Array, users: Array | None, classes: Array | None) -> Array | None:
    """Return each row's rank from 0 to 1 within its user, or None unless rows are a series.

    They are one if most uncorrelated combinations of the columns change smoothly from row to row. A
    table that is merely sorted has only one such combination.
    """
    owners = owner_numbers(users, len(x))
    series = owners if classes is None else owners * (classes.max() + 1) + classes
    order = np.argsort(series, kind="stable")[:EXAMINED_ROWS]
    flat = x.reshape(len(x), -1)[:, :EXAMINED_COLUMNS]
    if not _is_smooth(flat[order], numbered(series[order])):
        return None
    # In a table that is sorted by class, the last rows would all be of one.
    is_sorted = classes is not None and _changes(series, owners) < 2 * len(np.unique(series))
    return _relative_ranks(numbered(series) if is_sorted else owners)


def times_within_classes(
    times: Array, users: Array | None, classes: Array, train_share: float
) -> Array | None:
    """Return each row's rank from 0 to 1 within its user and class, or None if not needed.

    It is needed if the latest rows lack many of the classes, as when activities were recorded one
    after another.
    """
    owners = owner_numbers(users, len(times))
    order = np.argsort(times, kind="stable")
    ranks, counts = np.empty(len(times)), np.bincount(classes)
    latest = classes[order][_relative_ranks(owners[order]) > train_share]
    lacking = (np.bincount(latest, minlength=len(counts)) == 0) & (
        counts * (1 - train_share) >= FEWEST_TESTED
    )
    if counts[lacking].sum() < LACKING_SHARE * len(times):
        return None
    ranks[order] = _relative_ranks(numbered((owners * len(counts) + classes)[order]))
    return ranks


def _is_smooth(x: Array, series: Array) -> bool:
    varied = [column for column in x.T if len(np.unique(column)) > FEWEST_VALUES]
    if len(varied) < 2:
        return False
    values = np.stack(varied, axis=1, dtype=np.float64)
    known = np.isfinite(values).all(axis=1)
    values, series = values[known], series[known]
    neighbours, sizes = series[1:] == series[:-1], np.bincount(series)
    if neighbours.sum() < max(FEWEST_ROWS, 2 * len(varied)):
        return False
    for column in values.T:
        column -= np.bincount(series, column)[series] / sizes[series]
        column /= column.std() or 1
    spreads, axes = np.linalg.eigh(values.T @ values)
    real = spreads > 1e-6 * spreads.max()
    steps = np.diff(values @ (axes[:, real] / np.sqrt(spreads[real])), axis=0)[neighbours]
    # Von Neumann's ratio, which is twice one minus the correlation.
    ratios = np.linalg.eigvalsh(steps.T @ steps)
    smooth = np.count_nonzero(ratios < 2 * (1 - CORRELATION))
    return bool(smooth >= 2 and 2 * smooth > len(ratios))


def _changes(series: Array, owners: Array) -> int:
    return int(np.count_nonzero(np.diff(series[np.argsort(owners, kind="stable")])))


def _relative_ranks(series: Array) -> Array:
    sizes, ranks = np.bincount(series), np.empty(len(series))
    ranks[np.argsort(series, kind="stable")] = np.arange(len(series))
    return np.asarray((ranks + 1 - (sizes.cumsum() - sizes)[series]) / sizes[series])
