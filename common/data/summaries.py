"""Describing a dataset column by column, without the figures that few rows stand behind."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedpace.common.data.agreement import is_table
from fedpace.common.data.schema import ANSWERS, Schema

# No policy lowers this, since a smaller count comes close to naming its rows.
SMALLEST_CELL = 5
MOST_COLUMNS = 1000


class Described(NamedTuple):
    """A column that a summary covers."""

    name: str
    categories: tuple[str, ...]
    span: slice
    """Its place among the features, or among a sample's labels."""
    is_label: bool = False


def described_columns(schema: Schema) -> list[Described]:
    """Return the first columns of a table or of vectors, and then the labels. Texts and
    arrays are left out."""
    columns = [
        Described(column.name, column.categories, span)
        for column, span in (schema.spans if is_table(schema) else ())
        if not (column.is_text or column.shape)
    ]
    if schema.kind == "vector" and not schema.columns:
        numbers = range(schema.channels)
        columns = [Described(f"feature {n + 1}", (), slice(n, n + 1)) for n in numbers]
    if schema.has_several_labels:
        answers = ANSWERS * (schema.task == "multilabel")
        labels = [
            Described(t.name, t.categories or answers, s, True) for t, s in schema.label_spans
        ]
    elif schema.task == "segmentation":
        labels = [Described("class of the first pixel or token", schema.labels, slice(1), True)]
    else:
        classes = schema.labels if schema.task == "classification" else ()
        labels = [Described(schema.label_column or "label", classes, slice(1), True)]
    return columns[:MOST_COLUMNS] + labels[:MOST_COLUMNS]


def without_small(counts: Sequence[int], least: int) -> list[int | None]:
    """Return counts that have a known total, with None for the small ones. If only one is small,
    the next smallest goes too, or a subtraction would give it away."""
    sizes = np.array(counts)
    order = [index for index in np.argsort(sizes, kind="stable").tolist() if sizes[index]]
    small = sum(sizes[index] < least for index in order)
    withheld = set(order[: max(2, small)] if small else ())
    return [None if index in withheld else int(count) for index, count in enumerate(sizes)]
