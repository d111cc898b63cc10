"""Telling rows of token ids, which must never be scaled, from rows of measurements."""

import numpy as np

from fedpace.data_prep.source import Array

# Beyond this, float32 cannot tell one whole number from the next.
HIGHEST_ID = 2**24
FEWEST_TOKENS, LOWEST_TOKEN, EXAMINED_ROWS = 10, 4, 10_000


def are_ids(values: Array) -> bool:
    """Whether a model could look them up. Gaps do not count."""
    known = values[~np.isnan(values)]
    return bool(((known >= 0) & (known <= HIGHEST_ID) & (known == np.rint(known))).all())


def are_tokens(x: Array, is_table: bool) -> bool:
    """Every position draws from one vocabulary. So might a table's marks in several exams, so
    there only padding shows it."""
    if x.ndim != 2 or x.shape[1] < 2 or not are_ids(rows := x[:EXAMINED_ROWS]):
        return False
    # The second is the white of flat images.
    if not rows.max() > FEWEST_TOKENS or rows.max() == 255:
        return False
    used = rows > 0
    if _is_padded(used) or _is_padded(used[:, ::-1]):
        return True
    if is_table or rows.min() > LOWEST_TOKEN:
        return False
    means = (
        rows.sum(axis=0, dtype=np.float64)[used.any(axis=0)] / used.sum(axis=0)[used.any(axis=0)]
    )
    return bool(np.median(np.abs(means - np.median(means))) < 0.2 * rows[used].std())


def _is_padded(used: Array) -> bool:
    """Rows of several lengths, with zeros only after their ends."""
    is_tail = not (used[:, 1:] > used[:, :-1]).any()
    return is_tail and len(np.unique(used.sum(axis=1))) > 3
