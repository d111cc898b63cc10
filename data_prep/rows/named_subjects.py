"""Subjects that show only as the start of their rows' names, as in `patient04_slice3.png`."""

import re
from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.dates import is_date
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.source import Array, Rows, numbered

_START = re.compile(r"\D*\d+(?=[-_/\\ ])")
SAMPLED, FEWEST_SUBJECTS = 200, 12
# With fewer, the start is more likely the name of the class or of the user.
FOR_EACH_CLASS, FOR_EACH_USER = 5, 3


def with_named_subjects(rows: Rows, names: dict[str, Array], options: PrepareOptions) -> Rows:
    """`names` has each row's name, under what that is called. The labels are encoded."""
    if rows.subjects is not None or options.group_column:
        return rows
    for title, texts in names.items():
        if (subjects := _starts(texts)) is None:
            continue
        classes = 1 if rows.y.dtype.kind == "f" else len(np.unique(rows.y))
        users = 1 if rows.users is None else numbered(rows.users).max() + 1
        fewest = max(FEWEST_SUBJECTS, FOR_EACH_CLASS * classes, FOR_EACH_USER * users)
        sizes = np.bincount(subjects)
        if fewest <= len(sizes) <= 0.75 * len(texts) and sizes.max() <= len(texts) / 5:
            example = _start(texts[np.argmax(sizes[subjects] > 1)])
            note(
                f"Samples whose {title!r} starts alike, as with {example!r}, stay on one side of "
                f"any new split. --group-column {NO_COLUMN} lets them part."
            )
            # Such a guess is too weak to overrule a split that the source comes with.
            sides = 0 if options.resplit else rows.sides
            return replace(rows, subjects=numbered(2 * subjects + sides))
    return rows


def _starts(texts: Array) -> Array | None:
    """A number for each different start, if the texts are names that have one."""
    some = texts[:: len(texts) // SAMPLED + 1].tolist()
    are_names = len(set(some)) > 0.9 * len(some) and not any(map(is_date, some))
    if not are_names or sum(map(bool, map(_START.match, some))) < 0.9 * len(some):
        return None
    return numbered(np.array(list(map(_start, texts)), object))


def _start(text: str) -> str:
    return found[0] if (found := _START.match(text)) else text
