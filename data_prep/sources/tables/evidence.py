"""What a column's values say of its role, whatever it is called."""

import re

import numpy as np

from fedpace.data_prep.source import Array

# In this many rows or fewer, values are all different or in order by chance.
FEW_ROWS = 10
# Record numbers lie about this close together, though some records are gone.
CLOSE = 3
FEWEST_SUBJECTS = 12
_QUANTITY = re.compile(r"[-+<>~]?[$€£¥]?\s*\d[\d.,:/ -]*\s*[^\d\s]{0,6}")
_HASH = re.compile(r"[\da-f-]{8,}", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"\d[\d-]{8,}")


def is_whole(values: Array) -> bool:
    """Gaps do not count."""
    known = values[~np.isnan(values)]
    return bool(len(known) and (known == np.rint(known)).all())


def in_order(values: Array, owners: Array | None = None) -> bool:
    """Whether they never fall, or never rise, from one of an owner's rows to the next."""
    steps = steps_within(values, owners)
    return bool(
        len(steps) >= FEW_ROWS and steps.any() and ((steps >= 0).all() or (steps <= 0).all())
    )


def steps_within(values: Array, owners: Array | None) -> Array:
    if owners is None:
        return np.diff(values)
    order = np.argsort(owners, kind="stable")
    return np.asarray(np.diff(values[order])[np.diff(owners[order]) == 0])


def counts_rows(values: Array) -> bool:
    """Takes whole numbers that hardly repeat. They lie closer together than a measurement could
    without repeating itself, or are close and in order."""
    if len(values) <= FEW_ROWS or (gap := np.median(np.diff(np.unique(values)))) > CLOSE:
        return False
    return bool(in_order(values) or len(values) >= 35 * gap)


def rises_evenly(values: Array) -> bool:
    """As the record numbers of a sample of records do. A sorted measurement has tails."""
    return in_order(values) and abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.995


def restarts(values: Array, owners: Array) -> bool:
    """Whether it counts each owner's rows from the start."""
    _, firsts, sizes = np.unique(owners, return_index=True, return_counts=True)
    steps = steps_within(values, owners)
    is_counter = (values[firsts] <= 1).all() and (steps > 0).all() and sizes.max() > FEW_ROWS
    return bool(is_counter and np.median(steps) <= CLOSE)


def fixes_label(values: Array, labels: Array) -> bool:
    """Whether rows with one value share their label, as a patient's do, and that is neither chance
    nor a rule such as a threshold. Takes the labels' ranks."""
    levels, rows, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if not FEWEST_SUBJECTS <= len(levels) <= len(values) / 2:
        return False
    if len(np.unique(labels)) > len(levels):
        return _fixes_amount(rows, sizes, labels)
    own = np.zeros(len(levels), labels.dtype)
    own[rows] = labels
    mixed = np.count_nonzero(np.bincount(rows, labels != own[rows]))
    agreeing = np.square(np.bincount(labels) / len(labels)).sum()
    by_chance = (1 - agreeing) * np.count_nonzero(sizes > 1)
    if by_chance < FEWEST_SUBJECTS / 2 or mixed > by_chance / 20:
        return False
    turns = np.sign(np.diff(own))
    is_erratic = np.count_nonzero(np.diff(turns[turns != 0])) >= by_chance / 4
    return bool(is_erratic or np.count_nonzero(np.diff(rows)) < len(levels))


def _fixes_amount(rows: Array, sizes: Array, ranks: Array) -> bool:
    """Rows with one value have nearly one label, which is nothing like that at the next value."""
    means = np.bincount(rows, ranks) / sizes
    within = np.square(ranks - means[rows]).sum() / (len(ranks) - len(sizes))
    between_neighbours = np.square(np.diff(means)).mean() / 2
    return bool(within < 0.15 * ranks.var() and between_neighbours > 0.6 * ranks.var())


def are_serials(texts: list[str]) -> bool:
    """Such as `P0012` or a UUID, and unlike the codes of diagnoses or of models."""
    stems = {re.sub(r"\d+", "0", text) for text in texts}
    return (len(stems) == 1 and "0" in stems.pop()) or _most(
        [bool(_HASH.fullmatch(t)) for t in texts]
    )


def are_quantities(texts: list[str]) -> bool:
    return _most([bool(_QUANTITY.fullmatch(t)) and not _LONG_NUMBER.fullmatch(t) for t in texts])


def are_sentences(texts: list[str]) -> bool:
    return bool(np.median([len(text.split()) for text in texts]) >= 3)


def _most(truths: list[bool]) -> bool:
    return sum(truths) >= 0.9 * len(truths)
