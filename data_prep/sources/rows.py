"""Sources that are read whole, as one block of rows."""

from collections.abc import Iterator

import numpy as np

from common.console import warn
from common.data.dataset import Samples
from data_prep.labels import Labels
from data_prep.numeric import Pixels, numeric_coding
from data_prep.options import PrepareOptions
from data_prep.partition import rows_by_owner
from data_prep.source import Coding, Rows, Shard, Source, User, take


def source_from_rows(name: str, coding: Coding, labels: Labels, rows: Rows) -> Source:
    """Users are in the order of their first rows."""
    ids = np.full(len(rows.y), "0") if rows.users is None else rows.users.astype(str)
    names, firsts, owners = np.unique(ids, return_index=True, return_inverse=True)
    if names[0] == "" and not labels.ignored:
        raise ValueError(f"sample {firsts[0]} has an empty user id")

    def shards() -> Iterator[Shard]:
        samples, held, users = Samples(rows.x, rows.y), rows_by_owner(owners, len(names)), []
        for owner in np.argsort(firsts):
            own, in_test = held[owner], rows.in_test[held[owner]]
            halves = take(samples, own[~in_test]), take(samples, own[in_test])
            users.append(User(str(names[owner]), *halves))
        yield users

    split, has_users = bool(rows.in_test.any()), rows.users is not None
    return Source(
        name, coding, shards(), split=split, has_users=has_users, labels=labels, rows=rows
    )


def source_from_numbers(
    name: str, rows: Rows, options: PrepareOptions, gaps_allowed: bool
) -> Source:
    """The labels are still as the source has them. NaN marks a gap."""
    gappy = np.zeros(len(rows.y), bool)
    if gaps_allowed and rows.x.dtype.kind == "f":
        gappy |= np.isnan(rows.x).reshape(len(rows.y), -1).any(axis=1)
    if options.missing == "drop" and gappy.any():
        if gappy.all():
            raise ValueError("every row has a gap, so --missing drop leaves none")
        warn(f"{gappy.sum():,} of {len(gappy):,} rows have gaps, and are dropped.")
        rows, gappy = rows.only(~gappy), gappy[~gappy]
    coding, labels = numeric_coding(rows.x, options), Labels(options)
    coding.gaps_allowed = gaps_allowed and not isinstance(coding, Pixels)
    encoded = rows._replace(x=coding.encode(rows.x), y=labels.encode_all(rows.y))
    source = source_from_rows(name, coding, labels, encoded)
    source.has_gaps, source.takes = bool(gappy.any()), frozenset({"missing"})
    return source
