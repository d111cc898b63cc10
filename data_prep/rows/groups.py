"""Finding groups of rows that no split may divide: those of one subject, and copies of a row."""

import re
from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.dates import is_date
from fedpace.common.data.samples import row_hashes
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.source import Array, Rows, numbered

# Equal rows are copies if fewer than this many such rows would be expected by chance.
LIKELY_COPY = 0.05
# Correlated columns make that an underestimate, so down to here the labels have to agree too.
CERTAIN_COPY = 1e-9
HASHED_BYTES = 2**22

_PREFIX = re.compile(r"\D*\d+(?=[-_/\\ ])")
SAMPLED, FEWEST_SUBJECTS = 200, 12
# With fewer subjects, the prefix is more likely the name of the class or of the user.
MIN_PER_CLASS, MIN_PER_USER = 5, 3


def equal_rows(x: Array) -> Array:
    """Return a number for each row, which equal rows share."""
    step = max(1, HASHED_BYTES // max(1, x[:1].nbytes))
    # Adding zero makes -0.0 the same as 0.0.
    parts = (x[start : start + step] + x.dtype.type(0) for start in range(0, len(x), step))
    return numbered(np.concatenate([row_hashes(part) for part in parts]))


def find_copies(x: Array, y: Array, is_image: bool = False) -> Array | None:
    """Return a number for each row, which copies share, or None if there are no copies.

    Rows that are equal by chance, as a few yes or no answers often are, do not count as copies.
    """
    row_ids = equal_rows(x)
    _, firsts, counts = np.unique(row_ids, return_index=True, return_counts=True)
    repeated = np.flatnonzero(counts > 1)
    if len(repeated) and not is_image:
        expected = _expected_by_chance(x.reshape(len(x), -1), firsts, repeated)
        agree = np.bincount(row_ids, y != y[firsts][row_ids])[repeated] == 0
        likely = (expected >= CERTAIN_COPY) & (expected < LIKELY_COPY)
        mostly_agree = np.count_nonzero(likely & ~agree) <= np.count_nonzero(likely) / 10
        repeated = repeated[(expected < CERTAIN_COPY) | (likely & agree & mostly_agree)]
    if not len(repeated):
        return None
    return numbered(np.where(np.isin(row_ids, repeated), row_ids, len(x) + np.arange(len(x))))


def connected(*labellings: Array) -> Array:
    """Return a number for each row, which rows share if any chain of equal labels joins them."""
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
    """Return each row's group, joining the rows of one subject and the copies of a row."""
    known = [labels for labels in (rows.subjects, rows.copies) if labels is not None]
    return connected(*known) if known else np.arange(len(rows.y))


def spanning(groups: Array, owners: Array) -> Array:
    """Return a mask of the rows whose group has more than one owner."""
    some_owner = np.zeros(groups.max(initial=0) + 1, owners.dtype)
    some_owner[groups] = owners
    return np.asarray(np.bincount(groups, owners != some_owner[groups])[groups] > 0)


def latest_of_groups(times: Array, groups: Array) -> Array:
    """Return the last time in each row's group."""
    latest = np.full(groups.max(initial=0) + 1, -np.inf)
    np.maximum.at(latest, groups, times)
    return np.asarray(latest[groups])


def _expected_by_chance(x: Array, firsts: Array, repeated: Array) -> Array:
    """Return how often each repeated row would occur if the columns were independent.

    `firsts` indexes one of each distinct row.
    """
    count = len(firsts)
    before: Array = np.empty(0)
    expected = np.full(len(repeated), float(count))
    for column in x.T:
        _, values, counts = np.unique(column[firsts], return_inverse=True, return_counts=True)
        # The second of a pair of one-hot columns says nothing new.
        if not (len(counts) == 2 and np.array_equal(values, 1 - before)):
            # Without the row itself, which is known to have its own value.
            expected *= (counts[values[repeated]] - 0.5) / count
        if (expected < CERTAIN_COPY).all():
            break
        before = values
    return expected


def with_named_subjects(rows: Rows, names: dict[str, Array], options: PrepareOptions) -> Rows:
    """Detect subjects from the prefixes of the rows' names, as in `patient04_slice3.png`.

    `names` maps an id column to each row's text in it. The labels must be encoded already.
    """
    if rows.subjects is not None or options.group_column:
        return rows
    for title, texts in names.items():
        if (subjects := _prefix_numbers(texts)) is None:
            continue
        classes = 1 if rows.y.dtype.kind == "f" else len(np.unique(rows.y))
        users = 1 if rows.users is None else numbered(rows.users).max() + 1
        fewest = max(FEWEST_SUBJECTS, MIN_PER_CLASS * classes, MIN_PER_USER * users)
        sizes = np.bincount(subjects)
        if fewest <= len(sizes) <= 0.75 * len(texts) and sizes.max() <= len(texts) / 5:
            example = _prefix(texts[np.argmax(sizes[subjects] > 1)])
            note(
                f"Samples whose {title!r} starts alike, as with {example!r}, stay on one side of "
                f"any new split. --group-column {NO_COLUMN} turns that off."
            )
            # This evidence is too weak to overrule a split that the source comes with.
            split_ids = 0 if options.resplit else rows.split_ids
            return replace(rows, subjects=numbered(2 * subjects + split_ids))
    return rows


def _prefix_numbers(texts: Array) -> Array | None:
    """Return a number for each distinct prefix, or None unless the texts are names with one."""
    sample = texts[:: len(texts) // SAMPLED + 1].tolist()
    are_names = len(set(sample)) > 0.9 * len(sample) and not any(map(is_date, sample))
    if not are_names or sum(map(bool, map(_PREFIX.match, sample))) < 0.9 * len(sample):
        return None
    return numbered(np.array(list(map(_prefix, texts)), object))


def _prefix(text: str) -> str:
    return found[0] if (found := _PREFIX.match(text)) else text
