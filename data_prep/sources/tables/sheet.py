"""One table of a source: its label column, its user column and its decimal mark."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from fedpace.common.data.cells import AmbiguousDecimalError, decimal_mark
from fedpace.common.errors import InputError, quoted_list
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.splits import SplitId

SHOWN = 12


class SourceTable(NamedTuple):
    """One of a source's tables, with the user and the split that its file's name gives."""

    table: RawTable
    user: str | None = None
    """The user of all its rows, unless it has a column of users."""
    split_id: SplitId = SplitId.TRAIN
    file: str | None = None
    """The file's name, if the source has several."""


class Sheet:
    """A table whose columns can be found by the names that flags give them."""

    def __init__(self, part: SourceTable, options: PrepareOptions) -> None:
        self.part, self.table, self.name = part, part.table, part.table.name
        self._names, self._options = [name for name, _ in self.table.columns], options
        self._shift, like = 0, options.like_schema
        self.lists: set[int | None] = set()
        """The columns that list labels, whose commas are no decimal marks."""
        if self.table.counts_from is not None and (like is None or like.has_numbered_columns):
            self._number_columns(options)
        inherited = like is not None and "label_column" not in options.given
        names = options.label_names if inherited else expand_names(options.label_names, [self])
        self.labels = {name: (self._find if inherited else self.find)(name) for name in names}
        """The index of each label column, or None if the table lacks it."""
        self.label = next((index for index in self.labels.values() if index is not None), None)
        self.user = self.find(options.user_column)
        looked_up = [c.name for c in like.columns] if like else options.embedding_columns
        taken = {self.user} - {*map(self.find, expand_names(looked_up, [self]))}
        others = [p for p in range(len(self._names)) if p not in {*self.labels.values(), *taken}]
        self.columns = dict(zip(keys_of(self._names[p] for p in others), others, strict=True))
        """The indices of the other columns, by keys that match them across tables."""

    def check(self, may_lack_label: bool) -> None:
        """Refuse a table that lacks its label column or a user column that a flag names.

        If another table has labels, a test set may have none, and they count as withheld.
        """
        options, is_withheld = self._options, may_lack_label and self.part.split_id != SplitId.TRAIN
        if self.label is None and options.labelled and not is_withheld:
            raise self.no_column(
                next(iter(self.labels)), " Name the column to predict with --label-column."
            )
        if self.user is None and "user_column" in options.given:
            raise self.no_column(options.user_column)
        if self.user is not None and self.user in self.labels.values():
            raise InputError(
                f"{self.name}: the label and the user cannot be the same column. Change "
                "--label-column or --user-column."
            )

    def title(self, index: int) -> str:
        """Return the name of the column at that index."""
        return self._names[index]

    def array(self, index: int) -> Any:
        """Return the Arrow array of the column at that index."""
        return self.table.columns[index][1]

    def find(self, name: str) -> int | None:
        """Return the index of the column that a flag names or numbers, or None."""
        return self._find(
            str(int(name) + self._shift) if self._shift and name.isdecimal() else name
        )

    def no_column(self, name: str, advice: str = "") -> InputError:
        """Return the error for a column that the table lacks."""
        titles = shown([title for title, _ in self.table.columns])
        return InputError(f"{self.name} has no column {name!r} among {titles}.{advice}")

    @cached_property
    def decimal_mark(self) -> str:
        """The decimal mark, from --decimal or from the table's numbers."""
        options = self._options
        if options.decimal or not self.table.delimiter:
            return options.decimal or "."
        texts = options.like_schema.text_columns if options.like_schema else []
        given = (*options.skip_columns, *options.id_columns, *options.text_column)
        unread = {self.user, *map(self.find, expand_names(given, [self]))}
        unread |= {self._find(column.name) for column in texts} | self.lists
        indices = [index for index in range(len(self._names)) if index not in unread]
        try:
            return decimal_mark(self._marked_cells(indices), self.table.delimiter)
        except AmbiguousDecimalError as ambiguity:
            raise InputError(
                f"{self.name}, {ambiguity}. Give the decimal mark with --decimal . or --decimal ,"
            ) from ambiguity

    def _number_columns(self, options: PrepareOptions) -> None:
        """Number the columns from 1, so that a schema fits both a file and a frame of it."""
        self._shift = 1 - (self.table.counts_from or 0)
        self._names = [str(int(name) + self._shift) for name in self._names]
        if (like := options.like_schema) and not options.labelled:
            wanted = [column.name for column in like.columns]
            in_order = self._names == [str(index + 1) for index in range(len(wanted))]
            self._names = wanted if in_order else self._names

    def _find(self, name: str) -> int | None:
        """Find a column by its name in any case, or else by its position from 1."""
        name = name.strip()
        found = [i for i, title in enumerate(self._names) if title.lower() == name.lower()]
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named {name!r}.")
        is_position = name.isdecimal() and 0 < int(name[:9]) <= len(self._names)
        by_position = is_position and not all(title.isdecimal() for title in self._names)
        return found[0] if found else int(name) - 1 if by_position else None

    def _marked_cells(self, indices: list[int]) -> Iterator[tuple[int, str]]:
        assert self.table.lines is not None
        for array in map(self.array, indices):
            marked = pc.match_substring_regex(array, r"^\D?[^A-DF-Za-df-z]*[.,]")
            marked = pc.and_not(marked, pc.match_substring_regex(array, r":|^\d+\.\d\d?\."))
            for row in np.flatnonzero(marked.to_numpy(zero_copy_only=False)):
                yield int(self.table.lines[row]), array[row].as_py()


def expand_names(given: Iterable[str], sheets: list[Sheet]) -> Iterator[str]:
    """Yield the column names in a flag's values, splitting at commas what is no column's name."""
    for text in given:
        yield from [text] if any(s.find(text) is not None for s in sheets) else text.split(",")


def keys_of(names: Iterable[str]) -> Iterator[str]:
    """Yield each column name in lower case, with a counter on repeated names."""
    seen = Counter[str]()
    for name in map(str.lower, names):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


def shown(names: list[str]) -> str:
    """Format column names as a short list in brackets."""
    return f"[{quoted_list(names)}]"
