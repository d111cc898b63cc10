"""Honouring the split that a source comes with, as far as it can give a true score.

A ValueError gives a cause.
"""

from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.data_prep.labels import plain_spelling
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.groups import spanning
from fedpace.data_prep.source import Array, Rows, numbered
from fedpace.data_prep.splits import Side, kept_sides

PLACEHOLDERS = {"", "nan", "-1", "-9", "-99", "-999", "-9999", "99", "999", "9999", "?", "-", "x"}
PLACEHOLDERS |= {"unknown", "none", "null", "hidden", "withheld", "unlabeled", "unlabelled", "tbd"}
FEWEST_ROWS = 20
# A test set of one class is suspect if that is less likely than this.
IMPROBABLE = 1e-6


def with_train_and_test(rows: Rows, options: PrepareOptions) -> Rows:
    """Without the rows whose labels are withheld, and with no third side. The labels are still as
    the source has them."""
    if not options.labelled or not rows.sides.any():
        return rows
    if rows.sides.all():
        raise ValueError("it has a test set and no training samples")
    for side in (Side.TEST, Side.VALIDATION):
        if (withheld := _withheld(rows, side, options)).any():
            note(
                f"The labels of {withheld.sum():,} {side.name.lower()} rows are withheld, so those "
                "rows are left out. `fedpace predict` takes them."
            )
            rows = rows.only(~withheld)
    if not options.resplit:
        kept = kept_sides(list(map(Side, np.unique(rows.sides))))
        rows = rows.only(np.isin(rows.sides, [side for side in Side if side in kept]))
    return replace(rows, sides=(rows.sides != Side.TRAIN).astype(np.int8))


def without_leaks(rows: Rows, subject: str) -> Rows:
    """For a split that is kept. `subject` names the column of subjects."""
    if rows.subjects is not None and (both := spanning(rows.subjects, rows.sides)).any():
        raise ValueError(
            f"{len(np.unique(rows.subjects[both])):,} values of {subject} are in both its training "
            "and its test set, which would flatter the score. --resplit keeps each on one side, "
            f"and --group-column {NO_COLUMN} keeps the split as it is"
        )
    if rows.copies is None:
        return rows
    labels = numbered(rows.y)
    same = numbered(rows.copies * (labels.max() + 1) + labels)
    if (trained := spanning(same, rows.sides) & (rows.sides == Side.TEST)).any():
        if trained.sum() == np.count_nonzero(rows.sides):
            raise ValueError("every test row is a copy of a training row. Add --resplit")
        note(f"{trained.sum():,} test rows are copies of training rows, and are left out.")
    return rows.only(~trained)


def _withheld(rows: Rows, side: Side, options: PrepareOptions) -> Array:
    inside = rows.sides == side
    if rows.y.ndim != 1 or not inside.any():
        return np.zeros(len(inside), bool)
    values, places = np.unique(rows.y, return_inverse=True)
    trained = np.bincount(places[rows.sides == Side.TRAIN], minlength=len(values))
    held, like = np.unique(places[inside]), options.like_schema
    stated = like.class_names if like else options.labels
    names = {place: plain_spelling(str(values[place])) for place in held[trained[held] == 0]}
    names = {place: name for place, name in names.items() if str(values[place]) not in stated}
    is_constant = len(held) == 1 and inside.sum() >= FEWEST_ROWS
    if (like.task if like else options.task) == "regression":
        is_constant = is_constant and np.count_nonzero(trained) > FEWEST_ROWS > trained[held[0]]
        gaps = [place for place, name in names.items() if name == "nan"]
        return np.asarray(inside & (is_constant | np.isin(places, gaps)))
    withheld = [place for place, name in names.items() if name in PLACEHOLDERS]
    if withheld or not is_constant or stated:
        return np.asarray(inside & np.isin(places, withheld))
    if (trained[held[0]] / trained.sum()) ** inside.sum() >= IMPROBABLE:
        return np.zeros(len(inside), bool)
    if names or options.missing == "drop":
        return np.asarray(inside)
    raise ValueError(
        f"all {inside.sum():,} {side.name.lower()} rows have the label {str(values[held[0]])!r}. "
        "If that stands in for withheld labels, add --missing drop. If it is true, list the "
        "classes in --labels"
    )
