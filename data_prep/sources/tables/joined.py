"""Several tables as one, with their columns matched by name."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedpace.common.console import warn
from fedpace.common.data.cells import read_number
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.labels import plain_spelling
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, numbered
from fedpace.data_prep.sources.tables.columns import CellError, Cells, Texts
from fedpace.data_prep.sources.tables.sheet import Part, Sheet

_PADDED = re.compile(r"0\d+(\.\d+)?|\d+\.\d*[1-9]0+")


class TableColumn:
    """One column of all the tables. Where a table lacks it, its cells are gaps."""

    def __init__(self, sheets: list[Sheet], places: Sequence[int | None]) -> None:
        present = [(s, p) for s, p in zip(sheets, places, strict=True) if p is not None]
        self.title, self._sheets = present[0][0].title(present[0][1]), sheets
        self.lacking = [s for s, place in zip(sheets, places, strict=True) if place is None]
        self.is_categorical = any(s.table.columns[p][0] in s.table.categorical for s, p in present)
        self.arrays: list[Any] = [
            pa.nulls(sheet.table.rows) if place is None else sheet.array(place)
            for sheet, place in zip(sheets, places, strict=True)
        ]
        self.type = present[0][0].array(present[0][1]).type

    @cached_property
    def texts(self) -> Texts:
        return Texts.read(self.arrays)

    def cells(self, known_words: Collection[str] = (), is_label: bool = False) -> Cells:
        if pa.types.is_temporal(self.type) or isinstance(self.type, pa.BaseExtensionType):
            raise CellError(0, f"it holds {self.type}, and neither numbers nor words")
        pairs = zip(self.arrays, self._sheets, strict=True)
        parts = [Cells.read(array, sheet.decimal_mark) for array, sheet in pairs]
        cells = Cells.joined(parts)
        for word in filter(_PADDED.fullmatch, known_words):
            cells = cells.with_word(word, self.texts.rows_with(word))
        return cells.settled(known_words, is_label)

    def twins(self) -> list[tuple[str, str]]:
        """Codes such as 250.1 and 250.10, or 8 and 008, which are the same only as numbers."""
        if not (pa.types.is_string(self.type) or pa.types.is_large_string(self.type)):
            return []
        found = []
        for array, sheet in zip(self.arrays, self._sheets, strict=True):
            spellings: dict[float, str] = {}
            for text in sorted(Texts.read([array]).distinct[: limits.CLASSES].to_pylist(), key=len):
                if (number := read_number(text, sheet.decimal_mark)) is not None:
                    short = spellings.setdefault(number, text)
                    found += [(short, text)] * bool(short != text and _PADDED.fullmatch(text))
        return found


class Table:
    """All the rows of a source's tables, end to end."""

    def __init__(self, name: str, parts: list[Part], options: PrepareOptions) -> None:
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
        """All but the label and the user."""

    def label(self) -> TableColumn:
        return TableColumn(self.sheets, [sheet.label for sheet in self.sheets])

    def keys(self, flag: str, names: Iterable[str]) -> list[str]:
        """Of the columns that a flag names."""
        found: dict[str, None] = {}
        for name in (part for given in names for part in self._parts_of(given)):
            sheet = next((s for s in self.sheets if s.find(name) is not None), None)
            if sheet is None:
                raise self.sheets[0].no_column(name)
            keys = [key for key, place in sheet.columns.items() if place == sheet.find(name)]
            # Whether the label or the user is skipped, or is an id, makes no difference.
            if not keys and flag not in ("--skip-columns", "--id-columns"):
                role = "label" if sheet.find(name) == sheet.label else "user"
                advice = " -t user keeps each user on one side." * (flag == "--group-column")
                raise InputError(f"{flag} names {name!r}, which is the {role}.{advice}")
            found |= dict.fromkeys(keys)
        return list(found)

    def of_sheets(self, values: Sequence[object], dtype: Any) -> Array:
        """A value for each table, as one for each row."""
        return np.repeat(np.array(values, dtype), self.sizes)

    @cached_property
    def users(self) -> Array | None:
        ids = [found for sheet in self.sheets if (found := self._users_in(sheet)) is not None]
        if 0 < len(ids) < len(self.sheets):
            raise InputError(f"{self.name}: only some of its tables have a column of users.")
        if not ids:
            return None
        users = np.concatenate(ids)
        spellings: dict[str, str] = {}
        for user in dict.fromkeys(users.tolist()):
            plain = user if user.isdecimal() else plain_spelling(user)
            if (other := spellings.setdefault(plain, user)) != user:
                warn(
                    f"{self.name}: the users {other!r} and {user!r} look alike, and are kept apart."
                )
                break
        return users

    @cached_property
    def owners(self) -> Array:
        """Each row's user, as a number."""
        return np.zeros(self.rows, np.intp) if self.users is None else numbered(self.users)

    @cached_property
    def runs(self) -> list[Array]:
        """The ways in which rows may follow on from one another: by file, and by user in a file."""
        files = self.of_sheets(range(len(self.sheets)), np.intp)
        return [files] if self.users is None else [files, self.owners * len(self.sheets) + files]

    def place(self, row: int) -> str:
        for sheet in self.sheets:
            if row < sheet.table.rows:
                break
            row -= sheet.table.rows
        return f"{sheet.part.file or Path(sheet.name).name}, " * (
            len(self.sheets) > 1
        ) + sheet.table.place(row)

    def _parts_of(self, given: str) -> list[str]:
        is_whole = any(sheet.find(given) is not None for sheet in self.sheets)
        return [given] if is_whole else given.split(",")

    def _users_in(self, sheet: Sheet) -> Array | None:
        if sheet.user is None:
            return np.full(sheet.table.rows, sheet.part.user, object) if sheet.part.user else None
        try:
            users = Texts.read([sheet.array(sheet.user)]).of_rows()
        except CellError as fault:
            raise InputError(f"{sheet.name}, the users' column: {fault.cause}.") from None
        if self._options.labelled and (empty := users == "").any():
            place = sheet.table.place(int(empty.argmax()))
            raise InputError(f"{sheet.name}, {place}: the user is missing.")
        return users


def _related(sheets: list[Sheet]) -> list[Sheet]:
    """Without any table that is about something else, as a list of codes beside the data is."""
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
