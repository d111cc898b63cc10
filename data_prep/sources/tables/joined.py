"""Concatenating several tables into one, with their columns matched by name."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedpace.common.console import warn
from fedpace.common.data.cells import read_number
from fedpace.common.data.spellings import normalize_spelling
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, owner_numbers
from fedpace.data_prep.sources.tables.columns import (
    CellError,
    ParsedColumn,
    TextColumn,
    is_text_type,
    type_error,
)
from fedpace.data_prep.sources.tables.sheet import Sheet, SourceTable, expand_names

_PADDED = re.compile(r"0\d+(\.\d+)?|\d+\.\d*[1-9]0+")


class TableColumn:
    """One column across all the tables. Where a table lacks it, its cells are missing."""

    def __init__(self, sheets: list[Sheet], indices: Sequence[int | None]) -> None:
        present = [(s, p) for s, p in zip(sheets, indices, strict=True) if p is not None]
        self.title, self._sheets = present[0][0].title(present[0][1]), sheets
        self.lacking = [s for s, index in zip(sheets, indices, strict=True) if index is None]
        self.is_categorical = any(s.table.columns[p][0] in s.table.categorical for s, p in present)
        self.arrays: list[Any] = [
            pa.nulls(sheet.table.rows) if index is None else sheet.array(index)
            for sheet, index in zip(sheets, indices, strict=True)
        ]
        self.type = present[0][0].array(present[0][1]).type

    @cached_property
    def texts(self) -> TextColumn:
        """The column as text."""
        return TextColumn.read(self.arrays)

    def cells(self, known_words: Collection[str] = (), is_label: bool = False) -> ParsedColumn:
        """Parse the column. The `known_words` stay words, even if they look like numbers or NA."""
        if pa.types.is_temporal(self.type) or isinstance(self.type, pa.BaseExtensionType):
            raise type_error(self.type)
        pairs = zip(self.arrays, self._sheets, strict=True)
        parts = [ParsedColumn.read(array, sheet.decimal_mark) for array, sheet in pairs]
        cells = ParsedColumn.joined(parts)
        for word in filter(_PADDED.fullmatch, known_words):
            cells = cells.with_word(word, self.texts.rows_with(word))
        return cells.resolve_missing(known_words, is_label)

    def free_text(self) -> Array:
        """Return each row's text exactly as it is, or an empty one where a cell has none."""
        try:
            texts = pa.chunked_array([array.cast(pa.large_string()) for array in self.arrays])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise type_error(self.type) from None
        return np.asarray(texts.fill_null("").to_numpy(zero_copy_only=False))

    def equal_codes(self) -> list[tuple[str, str]]:
        """Return pairs of codes that are equal only as numbers, such as 8 and 008."""
        if not is_text_type(self.type):
            return []
        found = []
        for array, sheet in zip(self.arrays, self._sheets, strict=True):
            spellings: dict[float, str] = {}
            for text in sorted(
                TextColumn.read([array]).distinct[: limits.CLASSES].to_pylist(), key=len
            ):
                if (number := read_number(text, sheet.decimal_mark)) is not None:
                    short = spellings.setdefault(number, text)
                    found += [(short, text)] * bool(short != text and _PADDED.fullmatch(text))
        return found


class Table:
    """The concatenated rows of all of a source's tables."""

    def __init__(self, name: str, parts: list[SourceTable], options: PrepareOptions) -> None:
        self.name, self._options = name, options
        self.sheets = _related([Sheet(part, options) for part in parts])
        for sheet in self.sheets:
            sheet.check(may_lack_label=any(other.label is not None for other in self.sheets))
        self.sizes = [sheet.table.rows for sheet in self.sheets]
        self.rows = sum(self.sizes)
        keys = dict.fromkeys(key for sheet in self.sheets for key in sheet.columns)
        self.columns = {
            key: TableColumn(self.sheets, [sheet.columns.get(key) for sheet in self.sheets])
            for key in keys
        }
        """All columns but the label and the user, by key."""

    def labels(self) -> list[TableColumn]:
        """Return the label columns."""
        first = next(sheet for sheet in self.sheets if sheet.label is not None)
        found = []
        for name in first.labels:
            if set(indices := [sheet.labels.get(name) for sheet in self.sheets]) == {None}:
                raise first.no_column(name)
            found.append(TableColumn(self.sheets, indices))
        return found

    def labels_among(self, names: Iterable[str]) -> set[int]:
        """Return the positions among `labels` of the columns that a flag names."""
        first = next(sheet for sheet in self.sheets if sheet.label is not None)
        named = {first.find(name) for name in expand_names(names, self.sheets)} - {None}
        return {place for place, index in enumerate(first.labels.values()) if index in named}

    def keys(self, flag: str, names: Iterable[str]) -> list[str]:
        """Return the keys of the columns that a flag names."""
        found: dict[str, None] = {}
        for name in expand_names(names, self.sheets):
            sheet = next((s for s in self.sheets if s.find(name) is not None), None)
            if sheet is None:
                raise self.sheets[0].no_column(name)
            keys = [key for key, index in sheet.columns.items() if index == sheet.find(name)]
            # Whether the label or the user is skipped, or is an id, makes no difference.
            role = "label" if sheet.find(name) in sheet.labels.values() else "user"
            codes_label = (flag, role, self._options.task) == (
                "--category-columns",
                "label",
                "multitask",
            )
            if not (keys or codes_label or flag in ("--skip-columns", "--id-columns")):
                advice = " -t user keeps each user on one side." * (flag == "--group-column")
                raise InputError(f"{flag} names {name!r}, which is the {role}.{advice}")
            found |= dict.fromkeys(keys)
        return list(found)

    def repeat_by_table(self, values: Sequence[object], dtype: Any) -> Array:
        """Repeat one value for each table over that table's rows."""
        return np.repeat(np.array(values, dtype), self.sizes)

    @cached_property
    def users(self) -> Array | None:
        """Each row's user id, or None if the tables name no users."""
        ids = [found for sheet in self.sheets if (found := self._users_in(sheet)) is not None]
        if 0 < len(ids) < len(self.sheets):
            raise InputError(
                f"{self.name}: only some of its tables have a column of users. Add it to all."
            )
        if not ids:
            return None
        users = np.concatenate(ids)
        spellings: dict[str, str] = {}
        for user in dict.fromkeys(users.tolist()):
            plain = user if user.isdecimal() else normalize_spelling(user)
            if (other := spellings.setdefault(plain, user)) != user:
                warn(
                    f"{self.name}: the users {other!r} and {user!r} look alike, and are kept "
                    "apart. If they are one user, spell them the same."
                )
                break
        return users

    @cached_property
    def owners(self) -> Array:
        """Each row's user, as a number."""
        return owner_numbers(self.users, self.rows)

    @cached_property
    def runs(self) -> list[Array]:
        """The groupings in which rows may be consecutive: by file, and by user within a file."""
        files = self.repeat_by_table(range(len(self.sheets)), np.intp)
        return [files] if self.users is None else [files, self.owners * len(self.sheets) + files]

    def describe_row(self, row: int) -> str:
        """Describe where a row is, for a message."""
        for sheet in self.sheets:
            if row < sheet.table.rows:
                break
            row -= sheet.table.rows
        file = f"{sheet.part.file or Path(sheet.name).name}, " if self.sheets[1:] else ""
        return file + sheet.table.describe_row(row)

    def _users_in(self, sheet: Sheet) -> Array | None:
        if sheet.user is None:
            return np.full(sheet.table.rows, sheet.part.user, object) if sheet.part.user else None
        try:
            users = TextColumn.read([sheet.array(sheet.user)]).of_rows()
        except CellError as error:
            raise InputError(f"{sheet.name}, the users' column: {error.cause}.") from None
        if self._options.labelled and (empty := users == "").any():
            location = sheet.table.describe_row(int(empty.argmax()))
            raise InputError(f"{sheet.name}, {location}: the user is missing. Fill it in.")
        return users


def _related(sheets: list[Sheet]) -> list[Sheet]:
    """Drop any table that is about something else, such as a list of codes beside the data."""
    labelled = [sheet for sheet in sheets if sheet.label is not None]
    keys = {key for sheet in labelled for key in sheet.columns}
    widths = {len(sheet.table.columns) for sheet in labelled}
    kept = []
    for sheet in sheets:
        is_unlike = keys.isdisjoint(sheet.columns) and len(sheet.table.columns) not in widths
        if labelled and sheet.label is None and is_unlike:
            warn(f"{sheet.name} has none of the other tables' columns, and is not read.")
        else:
            kept.append(sheet)
    return kept
