"""Telling what a column is for from its name and its values, where no flag says."""

import re
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedpace.common.data.cells import read_number
from fedpace.common.data.dates import SPREADSHEET_DAYS
from fedpace.data_prep.source import Array, numbered
from fedpace.data_prep.sources.tables import evidence
from fedpace.data_prep.sources.tables.columns import CellError, Cells
from fedpace.data_prep.sources.tables.evidence import FEW_ROWS
from fedpace.data_prep.sources.tables.features import FEW_WORDS, MOST_CATEGORIES
from fedpace.data_prep.sources.tables.joined import Table, TableColumn
from fedpace.data_prep.sources.tables.names import Hint, hint_of
from fedpace.data_prep.sources.tables.special_columns import holds_dates, side_names
from fedpace.data_prep.splits import Side, side_of
from fedpace.data_prep.tokens import are_ids

SAMPLED = 200
FEWEST_UNIX_SECONDS = 10**8
_LEADING_ZERO = re.compile(r"0\d+")
_ID_HINTS = (Hint.ID, Hint.SUBJECT_ID, Hint.OTHER_ID)


class Role(Enum):
    """Each has the flag that gives a column that role."""

    FEATURE = "--feature-columns"
    CATEGORY = "--category-columns"
    EMBEDDING = "--embedding-columns"
    ID = "--id-columns"
    GROUP = "--group-column"
    TIME = "--time-column"
    SPLIT = "--split-column"
    WEIGHT = "--weight-column"
    SKIPPED = "--skip-columns"

    @property
    def is_feature(self) -> bool:
        return self in (Role.FEATURE, Role.CATEGORY, Role.EMBEDDING)


class Doubt(NamedTuple):
    """A column whose role only the user knows."""

    finding: str
    choices: dict[Role, str]
    """What the column would be, under each role that it might have."""


A_SUBJECT = "a patient, a customer or the like"


class Guesser:
    """The role of one column, as far as that follows from it alone."""

    def __init__(self, table: Table, column: TableColumn, labels: Array) -> None:
        """Takes each row's label as its rank."""
        self._table, self.column, self._labels = table, column, labels
        self.hint = hint_of(column.title)

    def guess(self) -> Role | Doubt:
        """Raises CellError for a column that holds neither numbers nor text."""
        if holds_dates(self.column):
            return Role.FEATURE if self.hint is Hint.BIRTH else Role.TIME
        may_split = self.hint in (Hint.SPLIT, Hint.IS_TRAIN, Hint.IS_TEST) or not self.is_numeric
        if may_split and (found := self._as_split()):
            return found
        if self.hint is Hint.FOLD and len(self.column.texts.distinct) <= 2 * FEW_ROWS:
            return Role.ID
        return self._of_numbers() if self.is_numeric else self._of_texts()

    @cached_property
    def cells(self) -> Cells:
        return self.column.cells()

    @cached_property
    def is_numeric(self) -> bool:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null
        if any(is_kind(self.column.type) for is_kind in kinds):
            return True
        if pa.types.is_temporal(self.column.type) or pa.types.is_nested(self.column.type):
            raise CellError(0, f"it holds {self.column.type}, and neither numbers nor words")
        first = [cell for array in self.column.arrays[:3] for cell in array[:10].to_pylist()]
        if all(isinstance(cell, str) and _is_number(cell) for cell in first):
            return True
        return 2 * sum(map(_is_number, self._sample)) > len(self._sample) or not self._sample

    @cached_property
    def _sample(self) -> list[str]:
        """Some of its cells that are not gaps."""
        texts = self.column.texts
        known = texts.index_of[~texts.are_gaps[texts.index_of]]
        return list(texts.distinct.take(known[:: len(known) // SAMPLED + 1]).to_pylist())

    def _as_split(self) -> Role | Doubt | None:
        sides = side_names(self.column)
        has_both = Side.TRAIN in sides and (Side.TEST in sides or Side.VALIDATION in sides)
        if (
            self.column.title.lower() == "train"
            and has_both
            and None not in sides
            and side_of(self._sample[0]) is None
        ):
            # It may as well say who had some training, or came by rail.
            share = np.mean(np.array(sides)[self.column.texts.index_of] == Side.TRAIN)
            choices = {Role.SPLIT: "the split", Role.FEATURE: "a feature"}
            return Doubt("it may mark the training rows", choices) if 0.5 < share < 1 else None
        if sides and None not in sides and (has_both or self.hint is Hint.SPLIT):
            return Role.SPLIT
        if (Side.TRAIN in sides and Side.TEST in sides) or (sides and self.hint is Hint.SPLIT):
            return Doubt(
                "it seems to name a split, and not every cell is train, test or validation",
                {Role.SPLIT: "the split, once its cells are", Role.FEATURE: "a feature"},
            )
        return None

    def _of_numbers(self) -> Role | Doubt:
        hint, cells = self.hint, self.cells
        if hint is Hint.SAMPLE_WEIGHT or (hint is Hint.WEIGHT and self._is_class_weight()):
            return Role.WEIGHT
        if hint in (Hint.DATE, Hint.TIME) and not cells.words and self._is_time(cells.numbers):
            return Role.TIME
        if hint is Hint.ITEM_ID and not cells.words and are_ids(cells.numbers):
            return self._of_items(Role.EMBEDDING)
        is_named = hint in (*_ID_HINTS, Hint.ITEM_ID, Hint.SUBJECT)
        if is_named and evidence.is_whole(cells.numbers):
            return self._of_named()
        return self._of_padded() if self._has_leading_zeros() else Role.FEATURE

    def _has_leading_zeros(self) -> bool:
        some = [
            str(c) for a in self.column.arrays[:3] for c in a[:: len(a) // SAMPLED + 1].to_pylist()
        ]
        return any(map(_LEADING_ZERO.fullmatch, some)) and evidence.is_whole(self.cells.numbers)

    def _of_padded(self) -> Role | Doubt:
        """Only codes are written so."""
        levels, rows = self._counts
        if levels == rows > FEW_ROWS:
            return Role.ID
        if levels <= FEW_WORDS:
            return Role.CATEGORY
        choices = {Role.CATEGORY: "a category"} if levels <= MOST_CATEGORIES else {}
        choices |= {Role.GROUP: A_SUBJECT, Role.FEATURE: "an amount", Role.ID: "none of these"}
        return Doubt("its numbers have leading zeros, as codes do", choices)

    def _of_texts(self) -> Role | Doubt:
        levels, rows = self._counts
        if self.hint is Hint.ITEM_ID and levels <= MOST_CATEGORIES:
            return self._of_items(Role.CATEGORY)
        if self.hint in (*_ID_HINTS, Hint.ITEM_ID, Hint.SUBJECT):
            return self._of_named()
        is_unique = levels == rows > FEW_ROWS
        most = MOST_CATEGORIES if self.column.is_categorical else FEW_WORDS
        if not (is_unique or levels > most) or evidence.are_quantities(self._sample):
            return Role.FEATURE
        if self.hint is not Hint.PERSON and evidence.are_sentences(self._sample):
            if 2 * levels > rows:
                return Doubt(
                    "it holds free text, which cannot be a feature yet",
                    {Role.SKIPPED: "not needed", Role.ID: "to be shown beside predictions"},
                )
        elif is_unique:
            return Role.ID
        elif evidence.are_serials(self._sample) or levels > 0.9 * rows:
            return Role.GROUP
        choices = {Role.GROUP: A_SUBJECT}
        choices |= {Role.CATEGORY: "a category"} if levels <= MOST_CATEGORIES else {}
        return Doubt(
            f"it has {levels:,} different values, such as {self._sample[0][:40]!r}",
            choices | {Role.ID: "neither"},
        )

    def _of_items(self, role: Role) -> Role:
        levels, rows = self._counts
        return Role.ID if levels == rows > FEW_ROWS else role

    def _of_named(self) -> Role:
        """A column whose name says that it holds ids."""
        (levels, rows), hint, table = self._counts, self.hint, self._table
        if hint is Hint.SUBJECT and levels <= FEW_ROWS:
            return Role.FEATURE
        if levels == rows or self._restarts():
            return Role.ID
        if hint is Hint.OTHER_ID and levels <= FEW_WORDS and rows > 2 * levels:
            return Role.CATEGORY
        pairs = table.owners * len(self.column.texts.distinct) + self.column.texts.index_of
        # Users who are the subjects themselves are scored on their own rows by design.
        is_users = table.users is not None and len(np.unique(pairs)) == table.owners.max() + 1
        return Role.ID if is_users or levels == 1 else Role.GROUP

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """Its different values, and the rows that have one."""
        texts = self.column.texts
        known = ~texts.are_gaps
        return int(known.sum()), int(known[texts.index_of].sum())

    def _restarts(self) -> bool:
        if not self.is_numeric or self.cells.gaps.any() or self.cells.words:
            return False
        return any(evidence.restarts(self.cells.numbers, run) for run in self._table.runs)

    def _is_class_weight(self) -> bool:
        """As against a body's weight, it has one value for each class."""
        weights, classes = numbered(self.cells.numbers), numbered(self._labels)
        return 0 < classes.max() < len(classes) / FEW_ROWS and np.array_equal(weights, classes)

    def _is_time(self, values: Array) -> bool:
        known, (low, high) = values[~np.isnan(values)], SPREADSHEET_DAYS
        if (levels := len(np.unique(known))) < 2:
            return False
        is_day = (low <= known.min() and known.max() < high) or known.min() >= 19_000_101
        if known.min() >= FEWEST_UNIX_SECONDS or (self.hint is Hint.DATE and is_day):
            return True
        if len(known) < len(values) or levels <= FEW_ROWS:
            return False
        # A model year that many rows share is a feature, though the table is sorted by it.
        return any(
            evidence.in_order(values, run)
            and (levels > FEW_WORDS or evidence.steps_within(values, run).all())
            for run in self._table.runs
        )


def _is_number(cell: str) -> bool:
    return any(read_number(cell, mark) is not None for mark in ".,")
