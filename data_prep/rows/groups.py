"""Rows that must stay on one side of a split: those of a subject, and the copies of a row."""

import numpy as np

from fedpace.common.data.samples import row_hashes
from fedpace.data_prep.source import Array, Rows, numbered

# Equal rows are copies if fewer than this many such rows would be expected by chance.
BY_CHANCE = 0.05
# Columns that go together make that a low guess. Down to here, the labels have to agree too.
SURELY = 1e-9
HASHED_BYTES = 2**22


def equal_rows(x: Array) -> Array:
    """A number for each row, which equal rows share."""
    step = max(1, HASHED_BYTES // max(1, x[:1].nbytes))
    # Adding zero makes -0.0 the same as 0.0.
    parts = (x[start : start + step] + x.dtype.type(0) for start in range(0, len(x), step))
    return numbered(np.concatenate([row_hashes(part) for part in parts]))


def find_copies(x: Array, y: Array, is_image: bool = False) -> Array | None:
    """A number for each row, which copies share. Rows that are equal by chance, as a few yes or no
    answers often are, keep their own. None if there are no copies."""
    kinds = equal_rows(x)
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    repeated = np.flatnonzero(counts > 1)
    if len(repeated) and not is_image:
        expected = _expected_by_chance(x.reshape(len(x), -1), firsts, repeated)
        agree = np.bincount(kinds, y != y[firsts][kinds])[repeated] == 0
        likely = (expected >= SURELY) & (expected < BY_CHANCE)
        mostly_agree = np.count_nonzero(likely & ~agree) <= np.count_nonzero(likely) / 10
        repeated = repeated[(expected < SURELY) | (likely & agree & mostly_agree)]
    if not len(repeated):
        return None
    return numbered(np.where(np.isin(kinds, repeated), kinds, len(x) + np.arange(len(x))))


def connected(*labellings: Array) -> Array:
    """A number for each row, which rows share if any chain of equal labels joins them."""
    if len(labellings) == 1:
        return numbered(labellings[0])
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(labellings[0])
    pairs = (np.unique(labels, return_index=True, return_inverse=True) for labels in labellings)
    firsts = np.concatenate([first[inverse] for _, first, inverse in pairs])
    edges = np.ones(len(firsts), bool), (np.tile(np.arange(count), len(labellings)), firsts)
    return numbered(connected_components(coo_array(edges, (count, count)), directed=False)[1])


def groups_of(rows: Rows) -> Array:
    known = [labels for labels in (rows.subjects, rows.copies) if labels is not None]
    return connected(*known) if known else np.arange(len(rows.y))


def spanning(groups: Array, owners: Array) -> Array:
    """For each row, whether its group has rows of another owner too."""
    some_owner = np.zeros(groups.max(initial=0) + 1, owners.dtype)
    some_owner[groups] = owners
    return np.asarray(np.bincount(groups, owners != some_owner[groups])[groups] > 0)


def latest_of_groups(times: Array, groups: Array) -> Array:
    """For each row, the last time in its group."""
    latest = np.full(groups.max(initial=0) + 1, -np.inf)
    np.maximum.at(latest, groups, times)
    return np.asarray(latest[groups])


def _expected_by_chance(x: Array, firsts: Array, repeated: Array) -> Array:
    """For each repeated kind of row, if the columns were independent. `firsts` has a row of each
    kind."""
    count = len(firsts)
    before: Array = np.empty(0)
    expected = np.full(len(repeated), float(count))
    for column in x.T:
        _, values, counts = np.unique(column[firsts], return_inverse=True, return_counts=True)
        # The second of a pair of one-hot columns says nothing new.
        if not (len(counts) == 2 and np.array_equal(values, 1 - before)):
            # Without the row itself, which is known to have its own value.
            expected *= (counts[values[repeated]] - 0.5) / count
        if (expected < SURELY).all():
            break
        before = values
    return expected
