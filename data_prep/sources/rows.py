"""Building a source from rows that were read whole. Bad rows raise ValueError."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.samples import Samples
from fedpace.data_prep.labels import LabelEncoder, with_one_spelling
from fedpace.data_prep.numeric import PixelEncoder, numeric_encoder
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.given_split import FEWEST_ROWS, with_train_and_test, without_leaks
from fedpace.data_prep.rows.groups import find_copies, with_named_subjects
from fedpace.data_prep.rows.row_order import times_from_order, times_within_classes
from fedpace.data_prep.source import Array, Rows, SampleEncoder, Source, User, owner_numbers, take
from fedpace.data_prep.targets import fitted_masks, task_for_several, with_targets


def source_from_rows(
    name: str, encoder: SampleEncoder, labels: LabelEncoder | None, rows: Rows
) -> Source:
    """Build a source from encoded rows, with its users in the order of their first rows."""
    owners = owner_numbers(rows.users, len(rows.y))
    firsts = np.unique(owners, return_index=True)[1]
    names = ["0"] if rows.users is None else rows.users[firsts].tolist()
    if "" in names and not (labels and labels.ignored):
        raise ValueError(f"sample {firsts[names.index('')]} has an empty user id. Give it one")

    def users(names: list[str]) -> Iterator[User]:
        # A user's training rows, and then its test rows.
        halves = 2 * owners + (rows.split_ids > 0)
        samples, order = Samples(np.arange(len(rows.y)), rows.y), np.argsort(halves, kind="stable")
        ends = np.bincount(halves, minlength=2 * len(names)).cumsum()
        parts = (take(samples, order[start:end]) for start, end in pairwise(np.r_[0, ends]))
        return (User(name, next(parts), next(parts)) for name in names)

    split, has_users = bool(rows.split_ids.any()), rows.users is not None
    shards = map(users, [names])
    return Source(name, encoder, shards, split=split, has_users=has_users, labels=labels, rows=rows)


def with_labels(
    rows: Rows, labels: LabelEncoder, options: PrepareOptions, are_names: bool = False
) -> Rows:
    """Encode the labels, and keep only the rows that can be trained on or scored."""
    if task := task_for_several(rows, options):
        return with_train_and_test(with_targets(rows, task, labels, options), options)
    if options.labelled and labels.task == "classification":
        rows = replace(rows, y=with_one_spelling(rows.y, labels.class_names))
    rows = with_train_and_test(rows, options)
    y = labels.encode_all(rows.y, are_names)
    tested = rows.split_ids > 0
    if options.labelled and labels.task == "classification" and not labels.were_given:
        train_classes, test_classes = (np.unique(y[part]) for part in (~tested, tested))
        is_conclusive = tested.sum() >= FEWEST_ROWS or rows.y.dtype.kind == "U"
        if (
            is_conclusive
            and len(test_classes) > 1
            and not (np.isin(test_classes, train_classes).any() or options.resplit)
        ):
            raise ValueError(
                "no test row is of a class that is trained on. Spell the labels alike in both, or "
                "list the classes in --labels"
            )
    return replace(rows, y=y)


def with_copies(rows: Rows, copies: Array | None, options: PrepareOptions, subject: str) -> Rows:
    """Record which rows are copies, and check the source's own split for leaks.

    `subject` names the column of subjects, for a message.
    """
    rows = replace(rows, copies=copies)
    if rows.split_ids.any() and not options.resplit:
        return without_leaks(rows, subject)
    has_classes = rows.y.dtype.kind != "f" and rows.targets is None
    if rows.times is not None and has_classes and options.t == "sample":
        rows = _with_every_class_tested(rows, rows.times, options)
    if copies is not None:
        count = len(copies) - copies.max() - 1
        note(f"{count:,} of {len(copies):,} rows are copies, and stay in their original's split.")
    return rows


def source_from_numbers(
    name: str,
    rows: Rows,
    options: PrepareOptions,
    allows_missing: bool,
    subject: str = "the groups",
    codes: Array | None = None,
) -> Source:
    """Build a source from numeric rows, with raw labels and with NaN for missing values.

    `codes` has a table's columns before any became one-hot.
    """
    labels, count = LabelEncoder(options), len(rows.y)
    if options.missing == "drop" and (incomplete := _has_missing_values(rows.x)).any():
        if incomplete.all():
            raise ValueError(
                "every row has a missing value, so --missing drop leaves none. Remove that flag"
            )
        note(f"{incomplete.sum():,} of {count:,} rows have missing values, and are dropped.")
    else:
        incomplete = np.zeros(count, bool)
    if task_for_several(rows, options) == "segmentation":
        rows = replace(rows, y=fitted_masks(rows.y, numeric_encoder(rows.x, options).shape))
    # For now `copies` says where each row that is kept came from.
    rows = with_labels(replace(rows, copies=np.arange(count)).only(~incomplete), labels, options)
    encoder = numeric_encoder(rows.x, options)
    is_image = isinstance(encoder, PixelEncoder)
    encoder.allows_missing = allows_missing and not is_image
    rows, kept = replace(rows, x=encoder.encode(rows.x), copies=None), rows.copies
    if options.labelled:
        compared = rows.x if codes is None else codes[kept] if len(rows.y) < count else codes
        rows = with_named_subjects(rows, rows.ids, options)
        if not is_image and _may_be_a_series(rows, options):
            classes = None if labels.several or labels.task == "regression" else rows.y
            rows = _in_row_order(rows, times_from_order(compared, rows.users, classes))
        rows = with_copies(rows, find_copies(compared, rows.y, is_image), options, subject)
    source = source_from_rows(name, encoder, labels, rows)
    source.has_missing, source.supported = (
        bool(_has_missing_values(rows.x).any()),
        frozenset({"missing"}),
    )
    return source


def _has_missing_values(x: Array) -> Array:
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
