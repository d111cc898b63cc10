"""Detecting a column's role from its name and its values, where no flag gives it."""

import re
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedpace.common.data.cells import is_number
from fedpace.common.data.dates import SPREADSHEET_DAYS
from fedpace.data_prep.numeric import HIGHEST_ID, are_ids
from fedpace.data_prep.rows.groups import equal_rows
from fedpace.data_prep.source import Array, numbered
from fedpace.data_prep.sources.tables import heuristics
from fedpace.data_prep.sources.tables.columns import ParsedColumn, is_number_type, type_error
from fedpace.data_prep.sources.tables.features import FEW_WORDS, MOST_CATEGORIES, Feature
from fedpace.data_prep.sources.tables.heuristics import FEW_ROWS, NameHint, name_hint
from fedpace.data_prep.sources.tables.joined import Table, TableColumn
from fedpace.data_prep.sources.tables.special_columns import holds_dates, split_ids_of_cells
from fedpace.data_prep.splits import SplitId, split_id_of

SAMPLED = 200
FEWEST_UNIX_SECONDS = 10**8
_LEADING_ZERO = re.compile(r"0\d+")
_ID_HINTS = {
    NameHint.ID,
    NameHint.SUBJECT_ID,
    NameHint.OTHER_ID,
    NameHint.ITEM_ID,
    NameHint.SUBJECT,
}
_SPLIT_HINTS = {NameHint.SPLIT, NameHint.IS_TRAIN, NameHint.IS_TEST}
EXAMINED_ROWS = 50_000
# Some records are entered twice.
DISTINCT_SHARE = 0.98


class Role(Enum):
    """What a column is used for. Each value is the flag that gives a column that role."""

    FEATURE = "--feature-columns"
    CATEGORY = "--category-columns"
    EMBEDDING = "--embedding-columns"
    TEXT = "--text-column"
    ID = "--id-columns"
    GROUP = "--group-column"
    TIME = "--time-column"
    SPLIT = "--split-column"
    WEIGHT = "--weight-column"
    SKIPPED = "--skip-columns"

    @property
    def is_feature(self) -> bool:
        """Whether the model gets a column with this role as input."""
        return self in (Role.FEATURE, Role.CATEGORY, Role.EMBEDDING, Role.TEXT)


class Ambiguity(NamedTuple):
    """A column whose role cannot be detected, with the roles that the user can choose from."""

    finding: str
    choices: dict[Role, str]
    """A description of what the column would be under each possible role."""


A_SUBJECT = "a patient, a customer or the like"


class RoleDetector:
    """A detector of one column's role, as far as that follows from the column alone."""

    def __init__(self, table: Table, column: TableColumn, labels: Array) -> None:
        """`labels` has the rank of each row's label."""
        self._table, self.column, self._labels = table, column, labels
        self.hint = name_hint(column.title)

    def detect(self) -> Role | Ambiguity:
        """Return the column's role, or raise CellError if it holds neither numbers nor text."""
        if holds_dates(self.column):
            return Role.FEATURE if self.hint is NameHint.BIRTH else Role.TIME
        if (self.hint in _SPLIT_HINTS or not self.is_numeric) and (found := self._as_split()):
            return found
        if self.hint is NameHint.FOLD and len(self.column.texts.distinct) <= 2 * FEW_ROWS:
            return Role.ID
        return self._of_numbers() if self.is_numeric else self._of_texts()

    @cached_property
    def cells(self) -> ParsedColumn:
        """The column's parsed cells."""
        return self.column.cells()

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most of the column's cells are numbers."""
        if is_number_type(self.column.type):
            return True
        if pa.types.is_temporal(self.column.type) or pa.types.is_nested(self.column.type):
            raise type_error(self.column.type)
        first = [cell for array in self.column.arrays[:3] for cell in array[:10].to_pylist()]
        if all(isinstance(cell, str) and is_number(cell) for cell in first):
            return True
        return 2 * sum(map(is_number, self._sample)) > len(self._sample) or not self._sample

    @cached_property
    def _sample(self) -> list[str]:
        """A sample of the cells that are not missing."""
        texts = self.column.texts
        known = texts.index_of[~texts.is_missing[texts.index_of]]
        return list(texts.distinct.take(known[:: len(known) // SAMPLED + 1]).to_pylist())

    def _as_split(self) -> Role | Ambiguity | None:
        splits = split_ids_of_cells(self.column)
        has_both = SplitId.TRAIN in splits and (
            SplitId.TEST in splits or SplitId.VALIDATION in splits
        )
        if (
            self.column.title.lower() == "train"
            and has_both
            and None not in splits
            and split_id_of(self._sample[0]) is None
        ):
            # It may as well say who had some training, or came by rail.
            share = np.mean(np.array(splits)[self.column.texts.index_of] == SplitId.TRAIN)
            choices = {Role.SPLIT: "the split", Role.FEATURE: "a feature"}
            return Ambiguity("it may mark the training rows", choices) if 0.5 < share < 1 else None
        if splits and None not in splits and (has_both or self.hint is NameHint.SPLIT):
            return Role.SPLIT
        if (SplitId.TRAIN in splits and SplitId.TEST in splits) or (
            splits and self.hint is NameHint.SPLIT
        ):
            return Ambiguity(
                "it seems to name a split, and not every cell is train, test or validation",
                {Role.SPLIT: "the split (and correct the other cells)", Role.FEATURE: "a feature"},
            )
        return None

    def _of_numbers(self) -> Role | Ambiguity:
        hint, cells = self.hint, self.cells
        if hint is NameHint.SAMPLE_WEIGHT or (hint is NameHint.WEIGHT and self._is_class_weight()):
            return Role.WEIGHT
        if (
            hint in (NameHint.DATE, NameHint.TIME)
            and not cells.words
            and self._is_time(cells.numbers)
        ):
            return Role.TIME
        if hint is NameHint.ITEM_ID and not cells.words and are_ids(cells.numbers):
            return self._of_items(Role.EMBEDDING)
        if hint in _ID_HINTS and heuristics.is_whole(cells.numbers):
            return self._of_named()
        return self._of_padded() if self._has_leading_zeros() else Role.FEATURE

    def _has_leading_zeros(self) -> bool:
        sample = [
            str(c) for a in self.column.arrays[:3] for c in a[:: len(a) // SAMPLED + 1].to_pylist()
        ]
        return any(map(_LEADING_ZERO.fullmatch, sample)) and heuristics.is_whole(self.cells.numbers)

    def _of_padded(self) -> Role | Ambiguity:
        """Return the role of numbers with leading zeros, which only codes have."""
        levels, rows = self._counts
        if levels == rows > FEW_ROWS:
            return Role.ID
        if levels <= FEW_WORDS:
            return Role.CATEGORY
        choices = {Role.CATEGORY: "a category"} if levels <= MOST_CATEGORIES else {}
        choices |= {Role.GROUP: A_SUBJECT, Role.FEATURE: "an amount", Role.ID: "none of these"}
        return Ambiguity("its numbers have leading zeros, as codes do", choices)

    def _of_texts(self) -> Role | Ambiguity:
        levels, rows = self._counts
        if self.hint is NameHint.ITEM_ID and levels <= MOST_CATEGORIES:
            return self._of_items(Role.CATEGORY)
        if self.hint in _ID_HINTS:
            return self._of_named()
        is_unique = levels == rows > FEW_ROWS
        limit = MOST_CATEGORIES if self.column.is_categorical else FEW_WORDS
        if not (is_unique or levels > limit) or heuristics.are_quantities(self._sample):
            return Role.FEATURE
        if self.hint is not NameHint.PERSON and heuristics.are_sentences(self._sample):
            if 2 * levels > rows:
                return Ambiguity(
                    "it holds free text",
                    {
                        Role.TEXT: "for the model to read",
                        Role.SKIPPED: "not needed",
                        Role.ID: "to be shown beside predictions",
                    },
                )
        elif is_unique:
            return Role.ID
        elif heuristics.are_serials(self._sample) or levels > 0.9 * rows:
            return Role.GROUP
        choices = {Role.GROUP: A_SUBJECT}
        choices |= {Role.CATEGORY: "a category"} if levels <= MOST_CATEGORIES else {}
        choices |= {Role.TEXT: "free text"} if heuristics.are_sentences(self._sample) else {}
        return Ambiguity(
            f"it has {levels:,} different values, such as {self._sample[0][:40]!r}",
            choices | {Role.ID: "neither"},
        )

    def _of_items(self, role: Role) -> Role:
        levels, rows = self._counts
        return Role.ID if levels == rows > FEW_ROWS else role

    def _of_named(self) -> Role:
        """Return the role of a column whose name says that it holds ids."""
        (levels, rows), hint, table = self._counts, self.hint, self._table
        if hint is NameHint.SUBJECT and levels <= FEW_ROWS:
            return Role.FEATURE
        if levels == rows or self._restarts():
            return Role.ID
        if hint is NameHint.OTHER_ID and levels <= FEW_WORDS and rows > 2 * levels:
            return Role.CATEGORY
        pairs = table.owners * len(self.column.texts.distinct) + self.column.texts.index_of
        # Users who are the subjects themselves are scored on their own rows by design.
        matches_users = table.users is not None and len(np.unique(pairs)) == table.owners.max() + 1
        return Role.ID if matches_users or levels == 1 else Role.GROUP

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """The number of distinct values, and of rows that have a value."""
        texts = self.column.texts
        known = ~texts.is_missing
        return int(known.sum()), int(known[texts.index_of].sum())

    def _restarts(self) -> bool:
        if not self.is_numeric or self.cells.missing.any() or self.cells.words:
            return False
        return any(heuristics.restarts(self.cells.numbers, run) for run in self._table.runs)

    def _is_class_weight(self) -> bool:
        """Return whether it has one value for each class, unlike a body weight."""
        weights, classes = numbered(self.cells.numbers), numbered(self._labels)
        return 0 < classes.max() < len(classes) / FEW_ROWS and np.array_equal(weights, classes)

    def _is_time(self, values: Array) -> bool:
        known, (low, high) = values[~np.isnan(values)], SPREADSHEET_DAYS
        if (levels := len(np.unique(known))) < 2:
            return False
        is_day = (low <= known.min() and known.max() < high) or known.min() >= 19_000_101
        if known.min() >= FEWEST_UNIX_SECONDS or (self.hint is NameHint.DATE and is_day):
            return True
        if len(known) < len(values) or levels <= FEW_ROWS:
            return False
        # A model year that many rows share is a feature, though the table is sorted by it.
        return any(
            heuristics.in_order(values, run)
            and (levels > FEW_WORDS or heuristics.steps_within(values, run).all())
            for run in self._table.runs
        )


def possible_ids(features: dict[str, Feature]) -> list[str]:
    """Return the features that may be ids: many whole values, under no measurement's name."""
    return [
        key
        for key, (column, values, _) in features.items()
        if name_hint(column.name) is not NameHint.MEASURE
        and heuristics.is_whole(values[:EXAMINED_ROWS])
        and len(np.unique(values[:EXAMINED_ROWS])) > FEW_ROWS
    ]


def find_record_numbers(
    table: Table, features: dict[str, Feature], keys: list[str]
) -> dict[str, Role | Ambiguity]:
    """Return a role for each of the features in `keys` that numbers the rows."""
    keys = [key for key in keys if not features[key].column.categories]
    # Alone, any column would have a value for each different row.
    rows = _distinct_rows(features) if keys and len(features) > 1 else np.arange(table.rows)
    found = {key: _as_record_number(table, key, features[key].values, rows) for key in keys}
    return {key: role for key, role in found.items() if role}


def find_subjects(
    features: dict[str, Feature], keys: list[str], labels: Array
) -> dict[str, Role | Ambiguity]:
    """Return the features in `keys` that may identify subjects. `labels` are ranks."""
    if not keys:
        return {}
    rows, found = _distinct_rows(features, EXAMINED_ROWS), dict[str, Role | Ambiguity]()
    for key in keys:
        values = features[key].values[rows]
        if heuristics.determines_label(values[~np.isnan(values)], labels[rows][~np.isnan(values)]):
            choices = {Role.GROUP: A_SUBJECT, Role.FEATURE: "a feature"}
            found[key] = Ambiguity("rows with one value of it share their label", choices)
    return found


def _distinct_rows(features: dict[str, Feature], limit: int | None = None) -> Array:
    """Return one of each distinct row, since copies would hide that a column never repeats."""
    values = np.stack([feature.values[:limit] for feature in features.values()], axis=1)
    return np.unique(equal_rows(values), return_index=True)[1]


def _as_record_number(
    table: Table, key: str, values: Array, rows: Array
) -> Role | Ambiguity | None:
    column = table.columns[key]
    # float32 would make large ids equal.
    values = column.cells().numbers if np.nanmax(np.abs(values)) > HIGHEST_ID else values
    if not np.isnan(values).any() and any(heuristics.restarts(values, run) for run in table.runs):
        return Role.ID
    values = values[rows][~np.isnan(values[rows])]
    if len(np.unique(values)) < DISTINCT_SHARE * len(values):
        return None
    if name_hint(column.title) is NameHint.NUMBERING or heuristics.counts_rows(values):
        return Role.ID
    if heuristics.rises_evenly(values):
        choices = {Role.ID: "a record number", Role.FEATURE: "a measurement"}
        return Ambiguity("it rises evenly from row to row", choices)
    return None
