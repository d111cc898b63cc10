"""Keeping the split that a source comes with, as far as it can give a true score.

A split that cannot raises ValueError.
"""

from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.spellings import normalize_spelling
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.groups import spanning
from fedpace.data_prep.source import Array, Rows, numbered
from fedpace.data_prep.splits import SplitId, map_splits

PLACEHOLDERS = {"", "nan", "-1", "-9", "-99", "-999", "-9999", "99", "999", "9999", "?", "-", "x"}
PLACEHOLDERS |= {"unknown", "none", "null", "hidden", "withheld", "unlabeled", "unlabelled", "tbd"}
FEWEST_ROWS = 20
# A test set of one class is suspect if that is less likely than this.
IMPROBABLE = 1e-6


def with_train_and_test(rows: Rows, options: PrepareOptions) -> Rows:
    """Drop the rows whose labels are withheld, and reduce the splits to train and test.

    The labels are not encoded yet.
    """
    if not options.labelled or not rows.split_ids.any():
        return rows
    if rows.split_ids.all():
        raise ValueError("it has a test set and no training samples. Add its training data")
    for split_id in (SplitId.TEST, SplitId.VALIDATION):
        if (withheld := _withheld(rows, split_id, options)).any():
            note(
                f"The labels of {withheld.sum():,} {split_id.name.lower()} rows are withheld, so "
                "those rows are left out. `fedpace predict` takes them."
            )
            rows = rows.only(~withheld)
    if not options.resplit:
        kept = map_splits(list(map(SplitId, np.unique(rows.split_ids))))
        rows = rows.only(
            np.isin(rows.split_ids, [split_id for split_id in SplitId if split_id in kept])
        )
    return replace(rows, split_ids=(rows.split_ids != SplitId.TRAIN).astype(np.int8))


def without_leaks(rows: Rows, subject: str) -> Rows:
    """Refuse a split that divides a subject, and drop test rows that copy training rows.

    `subject` names the column of subjects, for the message.
    """
    if rows.subjects is not None and (both := spanning(rows.subjects, rows.split_ids)).any():
        raise ValueError(
            f"{len(np.unique(rows.subjects[both])):,} values of {subject} are in both its training "
            "and its test set, which would inflate the score. --resplit keeps each on one side, "
            f"and --group-column {NO_COLUMN} keeps the split as it is"
        )
    if rows.copies is None:
        return rows
    labels = numbered(rows.y)
    same = numbered(rows.copies * (labels.max() + 1) + labels)
    if (leaked := spanning(same, rows.split_ids) & (rows.split_ids == SplitId.TEST)).any():
        if leaked.sum() == np.count_nonzero(rows.split_ids):
            raise ValueError("every test row is a copy of a training row. Add --resplit")
        note(f"{leaked.sum():,} test rows are copies of training rows, and are left out.")
    return rows.only(~leaked)


def _withheld(rows: Rows, split_id: SplitId, options: PrepareOptions) -> Array:
    inside = rows.split_ids == split_id
    if rows.y.ndim != 1 or rows.targets is not None or not inside.any():
        return np.zeros(len(inside), bool)
    values, indices = np.unique(rows.y, return_inverse=True)
    train_counts = np.bincount(indices[rows.split_ids == SplitId.TRAIN], minlength=len(values))
    present, like = np.unique(indices[inside]), options.like_schema
    class_names = like.class_names if like else options.labels
    names = {
        index: normalize_spelling(str(values[index]))
        for index in present[train_counts[present] == 0]
    }
    names = {index: name for index, name in names.items() if str(values[index]) not in class_names}
    is_constant = len(present) == 1 and inside.sum() >= FEWEST_ROWS
    if (like.task if like else options.task) == "regression":
        is_constant = (
            is_constant and np.count_nonzero(train_counts) > FEWEST_ROWS > train_counts[present[0]]
        )
        missing = [index for index, name in names.items() if name == "nan"]
        return np.asarray(inside & (is_constant | np.isin(indices, missing)))
    withheld = [index for index, name in names.items() if name in PLACEHOLDERS]
    if withheld or not is_constant or class_names:
        return np.asarray(inside & np.isin(indices, withheld))
    if (train_counts[present[0]] / train_counts.sum()) ** inside.sum() >= IMPROBABLE:
        return np.zeros(len(inside), bool)
    if names or options.missing == "drop":
        return np.asarray(inside)
    label = str(values[present[0]])
    raise ValueError(
        f"all {inside.sum():,} {split_id.name.lower()} rows have the label {label!r}. If that is a "
        "placeholder for withheld labels, add --missing drop. If it is true, list the classes in "
        "--labels"
    )
