"""Assigning samples to users, with as much heterogeneity as is asked for.

A partition is an array that gives each sample's owner, so no sample can be lost or given twice.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState  # NumPy promises never to change its streams.

from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array

QUANTILE_BINS = 10


def mix(owners: Array, share: float, rng: RandomState) -> Array:
    """Shuffle a random share of the samples among their owners, who all keep their sizes."""
    moving = rng.permutation(len(owners))[: round(share * len(owners))]
    mixed = owners.copy()
    mixed[np.sort(moving)] = owners[moving]
    return mixed


def assign(
    labels: Sequence[Array], users: int, options: PrepareOptions, rng: RandomState
) -> list[Array]:
    """Return a new owner for each sample of each split.

    A user has the same label mix in every split.
    """
    sizes = np.arange(1, users + 1) ** -float(options.power_law or 0)
    if options.dirichlet is None and options.classes_per_user is None:
        return [_owners(len(y), sizes, rng) for y in labels]
    if labels[0].dtype.kind == "f":
        labels = _binned(labels)
    classes = np.unique(np.concatenate(labels))
    advice = "Ask for fewer users."
    limits.check_size("The table of shares", 8 * users * len(classes), limits.TABLE_BYTES, advice)
    if options.dirichlet is not None:
        shares = _dirichlet(len(classes), users, options.dirichlet, rng)
    else:
        shares = _few_classes(len(classes), users, options.classes_per_user or 1, rng)
    assigned = [np.empty(len(y), int) for y in labels]
    for y, owners in zip(labels, assigned, strict=True):
        for label, share in zip(classes, shares, strict=True):
            rows = np.flatnonzero(y == label)
            owners[rows] = _owners(len(rows), share * sizes, rng)
    return assigned


def _binned(targets: Sequence[Array]) -> list[Array]:
    """Bin regression targets into classes of about equal size."""
    edges = np.quantile(np.concatenate(targets), np.arange(1, QUANTILE_BINS) / QUANTILE_BINS)
    return [np.searchsorted(edges, y) for y in targets]


def _dirichlet(classes: int, users: int, alpha: float, rng: RandomState) -> Array:
    """Draw each class's shares among the users, in logarithms since a small alpha underflows."""
    shape = (classes, users)
    logs = np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / alpha
    return np.asarray(np.exp(logs - logs.max(axis=1, keepdims=True)))


def _few_classes(classes: int, users: int, per_user: int, rng: RandomState) -> Array:
    """Give each user the classes that have the fewest users so far, so that all are covered."""
    if per_user > classes:
        raise InputError(
            f"--classes-per-user is {per_user}, but the data has {classes} classes. Lower it."
        )
    if per_user * users < classes:
        raise InputError(
            f"{users} users with {per_user} classes each cannot hold all {classes} classes. "
            "Raise --users or --classes-per-user."
        )
    held, user_counts = np.zeros((classes, users)), np.zeros(classes)
    for user in range(users):
        chosen = np.argsort(user_counts + rng.random_sample(classes))[:per_user]
        held[chosen, user] = 1
        user_counts[chosen] += 1
    return held


def _owners(count: int, weights: Array, rng: RandomState) -> Array:
    """Return `count` shuffled owners, each in proportion to its weight to within one."""
    exact = count * weights / weights.sum()
    counts = exact.astype(int)
    # Ties are broken at random, or the first users would get every class's remainder.
    by_remainder = np.lexsort((rng.random_sample(len(exact)), counts - exact))
    counts[by_remainder[: count - counts.sum()]] += 1
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


def rows_by_owner(owners: Array, users: int) -> list[Array]:
    """Return the rows of each user."""
    ends = np.bincount(owners, minlength=users).cumsum()
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])
