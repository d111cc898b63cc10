"""Choosing the training samples that a run holds out for validation, the same in every round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.annotations import GROUP, TIME, splitmix64
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.user_lists import Indices, Mask
from fedpace.common.seeding import stream


def held_out(dataset: Dataset, user: str, samples: int, share: float, seed: int) -> Mask:
    """Return a mask of the user's training samples that are held out for validation."""
    if share and samples and dataset.has_annotation(GROUP):
        return _by_groups(dataset, dataset.indices_of([user]), np.array([samples]), share, seed)
    if not (size := int(share * samples)):
        return np.zeros(samples, bool)
    return stream(seed, "validation", user=user).permutation(samples) < size


def held_out_sizes(
    dataset: Dataset, indices: Indices, sizes: NDArray[np.int64], share: float, seed: int
) -> NDArray[np.int64]:
    """Return how many samples each user holds out, given each one's training samples in `sizes`."""
    if not (share and sizes.any() and dataset.has_annotation(GROUP)):
        return np.asarray(share * sizes, np.int64)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    held = _by_groups(dataset, indices, sizes, share, seed)
    return np.bincount(owners[held], minlength=len(sizes))


def _by_groups(
    dataset: Dataset, indices: Indices, sizes: NDArray[np.int64], share: float, seed: int
) -> Mask:
    """Hold out whole groups: a user's latest if there are times, and otherwise random ones.

    A group that several users hold is decided by its own random number alone, so that they all
    agree.
    """
    groups, times = (dataset.annotation(name, indices) for name in (GROUP, TIME))
    assert groups is not None
    salt = stream(seed, "validation").integers(2**63, dtype=np.uint64)
    draws = splitmix64(splitmix64(groups) ^ salt) / 2.0**64 if times is None else 1 - times
    held, unshared = draws < share, groups >= 0
    owners = np.repeat(np.arange(len(sizes)), sizes)
    held[unshared] = _lowest_of_each(owners[unshared], groups[unshared], draws[unshared], share)
    return np.asarray(held)


def _lowest_of_each(
    owners: Indices, groups: NDArray[Any], draws: NDArray[Any], share: float
) -> Any:
    """Select the `share` of each user's groups with the lowest draws, rounded down, and any ties.

    If that rounds to none, each group is decided by its own draw.
    """
    _, firsts = np.unique(groups, return_index=True)
    order = firsts[np.lexsort((draws[firsts], owners[firsts]))]
    counts = np.bincount(owners[order])
    starts, wanted = counts.cumsum() - counts, (share * counts).astype(int)
    ranked, has_quota = draws[order], wanted > 0
    limits, highest = np.full(len(counts), share), np.full(len(counts), np.inf)
    limits[has_quota], highest[has_quota] = (
        ranked[(starts + n - 1)[has_quota]] for n in (wanted, counts)
    )
    # A tie must leave something to train on.
    return (draws <= limits[owners]) & (draws < highest[owners])
