"""A CSV table: a row a sample, with a label column, perhaps a user column, and features."""

from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from common.console import warn
from common.data.cells import (
    DELIMITERS,
    ROWS_ABOVE_HEADER,
    DoubtfulMarkError,
    decimal_mark,
    read_number,
    read_rows,
)
from common.errors import InputError
from data_prep import limits
from data_prep.files import open_text
from data_prep.options import PrepareOptions
from data_prep.source import Source
from data_prep.sources.arrays import source_from_numbers

_TAKES = frozenset({"label_column", "user_column", "skip_columns", "decimal"})
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


def open_table(path: Path, options: PrepareOptions) -> Source:
    limits.check_size(path, path.stat().st_size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    table = _Table(path, options)
    mark = options.decimal or table.decimal_mark()
    values, labels, users = array("f"), [], []
    for line, cells in table.rows():
        for column in table.features:
            if (number := read_number(cells[column], mark)) is None:
                raise table.not_a_number(line, column, cells[column])
            values.append(number)
        limits.check_size(path, 4 * len(values), limits.TABLE_BYTES, "Use LEAF JSON shards.")
        if cells[table.label].lower() in _MISSING:
            raise InputError(f"{path}, line {line}: the label is missing.")
        number = read_number(cells[table.label], mark)
        labels.append(cells[table.label] if number is None else f"{number:.15g}")
        if table.user is not None:
            if not cells[table.user]:
                raise InputError(f"{path}, line {line}: the user is missing.")
            users.append(cells[table.user])
    if not labels:
        raise InputError(f"{path} has a header and no rows.")
    for ids in (labels, users):
        _warn_of_lookalikes(path, ids)
    arrays = {"x": np.asarray(values).reshape(len(labels), -1), "y": np.array(labels)}
    source = source_from_numbers(
        "CSV", [arrays | ({"user": np.array(users)} if users else {})], options
    )
    source.takes = _TAKES
    return source


def _warn_of_lookalikes(path: Path, ids: list[str]) -> None:
    """Only a warning, since `a` and `A` can well be two classes."""
    spellings: dict[str, str] = {}
    for spelling in dict.fromkeys(ids):
        if (other := spellings.setdefault(spelling.casefold().rstrip("."), spelling)) != spelling:
            warn(f"{path}: {other!r} and {spelling!r} look alike, and are kept apart.")
            return


class _Table:
    """The header is the first row that names the label column, which also settles the delimiter."""

    def __init__(self, path: Path, options: PrepareOptions) -> None:
        self._path = path
        self._delimiter, self._header_line, self._header = self._find_header(options.label_column)
        self.label = self._column(options.label_column)
        has_user = "user_column" in options.given or "user" in map(str.lower, self._header)
        self.user = self._column(options.user_column) if has_user else None
        if self.user == self.label:
            raise InputError(f"{path}: the label and the user cannot be the same column.")
        other = {self.label, self.user, *map(self._column, options.skip_columns)}
        if not self._header[0]:
            warn(f"{path}: the first column has no name, so it is not taken as a feature.")
        self.features = [i for i, name in enumerate(self._header) if name and i not in other]
        if not self.features:
            raise InputError(f"{path} has no columns left to be features.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self._header)
        unnamed = [column for column in range(1, width) if not self._header[column]]
        for line, cells in self._cells(self._delimiter):
            if line <= self._header_line:
                continue
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{self._path}, line {line}: the row has {len(cells)} cells, "
                    f"and the header has {width}."
                )
            if any(cells[column] for column in unnamed):
                raise InputError(f"{self._path}, line {line}: a value is in a column with no name.")
            yield line, cells

    def decimal_mark(self) -> str:
        numbers = ((line, cells[column]) for line, cells in self.rows() for column in self.features)
        try:
            return decimal_mark(numbers, self._delimiter)
        except DoubtfulMarkError as doubt:
            raise InputError(
                f"{self._path}, {doubt}. Give the decimal mark with --decimal . or --decimal ,"
            ) from doubt

    def not_a_number(self, line: int, column: int, cell: str) -> InputError:
        found = f"{cell!r} is not a finite number" if cell else "the cell is empty"
        return InputError(
            f"{self._path}, line {line}, column {self._header[column]!r}: {found}. "
            "Correct it, or name the column in --skip-columns or --user-column."
        )

    def _cells(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        with open_text(self._path) as file:
            yield from read_rows(file, delimiter)

    def _find_header(self, label: str) -> tuple[str, int, list[str]]:
        widest: list[str] = []
        for delimiter in DELIMITERS:
            for line, cells in islice(self._cells(delimiter), ROWS_ABOVE_HEADER):
                while not cells[-1]:
                    cells.pop()
                if label.strip().lower() in map(str.lower, cells):
                    return delimiter, line, cells
                widest = max(widest, cells, key=len)
        raise self._no_column(label, widest, " Name the column to predict with --label-column.")

    def _column(self, name: str) -> int:
        found = [i for i, cell in enumerate(self._header) if cell.lower() == name.strip().lower()]
        if len(found) > 1:
            raise InputError(f"{self._path} has {len(found)} columns named {name!r}.")
        if not found:
            raise self._no_column(name, self._header)
        return found[0]

    def _no_column(self, name: str, header: list[str], advice: str = "") -> InputError:
        shown = ", ".join(repr(cell[:30]) for cell in header[:12]) + (
            ", ..." if header[12:] else ""
        )
        return InputError(f"{self._path} has no column {name!r} among [{shown}].{advice}")
