"""Which training samples a run holds out for validation. They are the same in every round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.annotations import GROUP, TIME, scrambled
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.user_lists import Indices, Mask
from fedpace.common.seeding import stream


def held_out(dataset: Dataset, user: str, samples: int, share: float, seed: int) -> Mask:
    """For each of the user's training samples."""
    if share and samples and dataset.has_annotation(GROUP):
        return _by_groups(dataset, dataset.places([user]), np.array([samples]), share, seed)
    if not (size := int(share * samples)):
        return np.zeros(samples, bool)
    return stream(seed, "validation", user=user).permutation(samples) < size


def held_out_sizes(
    dataset: Dataset, places: Indices, sizes: NDArray[np.int64], share: float, seed: int
) -> NDArray[np.int64]:
    """How many of them that is, for many users at once. `sizes` are their training samples."""
    if not (share and sizes.any() and dataset.has_annotation(GROUP)):
        return np.asarray(share * sizes, np.int64)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    held = _by_groups(dataset, places, sizes, share, seed)
    return np.bincount(owners[held], minlength=len(sizes))


def _by_groups(
    dataset: Dataset, places: Indices, sizes: NDArray[np.int64], share: float, seed: int
) -> Mask:
    """Whole groups: a user's latest if there are times, and otherwise drawn ones. A group that
    several users hold goes by its own draw alone, so that they agree on it."""
    groups, times = (dataset.annotation(name, places) for name in (GROUP, TIME))
    assert groups is not None
    salt = stream(seed, "validation").integers(2**63, dtype=np.uint64)
    draws = scrambled(scrambled(groups) ^ salt) / 2.0**64 if times is None else 1 - times
    held, own = draws < share, groups >= 0
    owners = np.repeat(np.arange(len(sizes)), sizes)
    held[own] = _lowest_of_each(owners[own], groups[own], draws[own], share)
    return np.asarray(held)


def _lowest_of_each(
    owners: Indices, groups: NDArray[Any], draws: NDArray[Any], share: float
) -> Any:
    """That share of each owner's groups, rounded down, and with them any that tie. Where that is
    none, each group goes by its own draw."""
    _, firsts = np.unique(groups, return_index=True)
    order = firsts[np.lexsort((draws[firsts], owners[firsts]))]
    counts = np.bincount(owners[order])
    starts, wanted = counts.cumsum() - counts, (share * counts).astype(int)
    ranked, some = draws[order], wanted > 0
    limits, highest = np.full(len(counts), share), np.full(len(counts), np.inf)
    limits[some], highest[some] = (ranked[(starts + n - 1)[some]] for n in (wanted, counts))
    # A tie must leave something to train on.
    return (draws <= limits[owners]) & (draws < highest[owners])
