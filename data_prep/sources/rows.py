"""Sources that are read whole, as one block of rows. A ValueError gives a cause."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.samples import Samples
from fedpace.data_prep.labels import Labels, with_one_spelling
from fedpace.data_prep.numeric import Pixels, numeric_coding
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.given_split import FEWEST_ROWS, with_train_and_test, without_leaks
from fedpace.data_prep.rows.groups import find_copies
from fedpace.data_prep.rows.named_subjects import with_named_subjects
from fedpace.data_prep.rows.row_order import times_from_order, times_within_classes
from fedpace.data_prep.source import Array, Coding, Rows, Source, User, numbered, take


def source_from_rows(name: str, coding: Coding, labels: Labels | None, rows: Rows) -> Source:
    """Users are in the order of their first rows."""
    owners = np.zeros(len(rows.y), np.intp) if rows.users is None else numbered(rows.users)
    firsts = np.unique(owners, return_index=True)[1]
    names = ["0"] if rows.users is None else rows.users[firsts].tolist()
    if "" in names and not (labels and labels.ignored):
        raise ValueError(f"sample {firsts[names.index('')]} has an empty user id")

    def users(names: list[str]) -> Iterator[User]:
        # A user's training rows, and then its test rows.
        halves = 2 * owners + (rows.sides > 0)
        samples, order = Samples(np.arange(len(rows.y)), rows.y), np.argsort(halves, kind="stable")
        ends = np.bincount(halves, minlength=2 * len(names)).cumsum()
        parts = (take(samples, order[start:end]) for start, end in pairwise(np.r_[0, ends]))
        return (User(name, next(parts), next(parts)) for name in names)

    split, has_users = bool(rows.sides.any()), rows.users is not None
    shards = map(users, [names])
    return Source(name, coding, shards, split=split, has_users=has_users, labels=labels, rows=rows)


def with_labels(
    rows: Rows, labels: Labels, options: PrepareOptions, are_names: bool = False
) -> Rows:
    """With its labels encoded, and with only the rows that can be trained on or scored."""
    if options.labelled and labels.task == "classification":
        rows = replace(rows, y=with_one_spelling(rows.y, labels.stated))
    rows = with_train_and_test(rows, options)
    y = labels.encode_all(rows.y, are_names)
    tested = rows.sides > 0
    if options.labelled and labels.task == "classification" and not labels.were_given:
        trained, held = (np.unique(y[part]) for part in (~tested, tested))
        is_telling = tested.sum() >= FEWEST_ROWS or rows.y.dtype.kind == "U"
        if is_telling and len(held) > 1 and not (np.isin(held, trained).any() or options.resplit):
            raise ValueError(
                "no test row is of a class that is trained on. Spell the labels alike in both, or "
                "list the classes in --labels"
            )
    return replace(rows, y=y)


def with_copies(rows: Rows, copies: Array | None, options: PrepareOptions, subject: str) -> Rows:
    """`subject` says what the subjects are, for a message."""
    rows = replace(rows, copies=copies)
    if rows.sides.any() and not options.resplit:
        return without_leaks(rows, subject)
    if rows.times is not None and rows.y.dtype.kind != "f" and options.t == "sample":
        rows = _with_every_class_tested(rows, rows.times, options)
    if copies is not None:
        count = len(copies) - copies.max() - 1
        note(f"{count:,} of {len(copies):,} rows are copies, and stay on their original's side.")
    return rows


def source_from_numbers(
    name: str,
    rows: Rows,
    options: PrepareOptions,
    gaps_allowed: bool,
    subject: str = "the groups",
    codes: Array | None = None,
) -> Source:
    """The labels are still as the source has them, and NaN marks a gap. `codes` has a table's
    columns before any became one-hot."""
    labels, count = Labels(options), len(rows.y)
    if options.missing == "drop" and (gappy := _gappy(rows.x)).any():
        if gappy.all():
            raise ValueError("every row has a gap, so --missing drop leaves none")
        note(f"{gappy.sum():,} of {count:,} rows have gaps, and are dropped.")
    else:
        gappy = np.zeros(count, bool)
    # For now `copies` says where each row that is kept came from.
    rows = with_labels(replace(rows, copies=np.arange(count)).only(~gappy), labels, options)
    coding = numeric_coding(rows.x, options)
    is_image = isinstance(coding, Pixels)
    coding.gaps_allowed = gaps_allowed and not is_image
    rows, kept = replace(rows, x=coding.encode(rows.x), copies=None), rows.copies
    if options.labelled:
        compared = rows.x if codes is None else codes[kept] if len(rows.y) < count else codes
        rows = with_named_subjects(rows, rows.ids, options)
        if not is_image and _may_be_a_series(rows, options):
            classes = rows.y if labels.task == "classification" else None
            rows = _in_row_order(rows, times_from_order(compared, rows.users, classes))
        rows = with_copies(rows, find_copies(compared, rows.y, is_image), options, subject)
    source = source_from_rows(name, coding, labels, rows)
    source.has_gaps, source.takes = bool(_gappy(rows.x).any()), frozenset({"missing"})
    return source


def _gappy(x: Array) -> Array:
    if x.dtype.kind != "f":
        return np.zeros(len(x), bool)
    return np.asarray(np.isnan(x).reshape(len(x), -1).any(axis=1))


def _may_be_a_series(rows: Rows, options: PrepareOptions) -> bool:
    return rows.times is None and rows.subjects is None and not options.time_column


def _in_row_order(rows: Rows, times: Array | None) -> Rows:
    if times is not None:
        note(
            "Each row is much like the one before it, so the rows are taken to be in order of "
            f"time, and the last are held out. --time-column {NO_COLUMN} draws them at random."
        )
    return replace(rows, times=times)


def _with_every_class_tested(rows: Rows, times: Array, options: PrepareOptions) -> Rows:
    if (within := times_within_classes(times, rows.users, rows.y, options.tf)) is None:
        return rows
    note("The latest rows lack some classes, so the latest of each class are held out.")
    return replace(rows, times=within)
