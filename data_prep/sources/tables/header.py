"""Finding a table's delimiter and its header, if it has one."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.cells import ROWS_ABOVE_HEADER, read_number
from fedpace.common.errors import InputError
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import GAPS

Row = tuple[int, list[str]]


class Grid(Protocol):
    """Rows of text, which may have a title or no header: a CSV file, or a workbook's sheet."""

    @property
    def name(self) -> str: ...

    @property
    def delimiters(self) -> str: ...

    @property
    def line_count(self) -> int:
        """Or 0, if only reading can tell."""

    def rows(self, delimiter: str, keep_empty: bool = False) -> Iterator[Row]: ...


class Header(NamedTuple):
    delimiter: str
    first_line: int
    """Of the data."""
    names: list[str]
    counts_from: int | None = None
    """If the names are the columns' numbers."""


def find_header(grid: Grid, options: PrepareOptions) -> Header:
    """It is the row that names the label, or the most of a schema's columns."""
    path = grid.name
    tops = {mark: list(islice(grid.rows(mark), ROWS_ABOVE_HEADER)) for mark in grid.delimiters}
    if not (tops := {mark: top for mark, top in tops.items() if top}):
        raise InputError(f"{path} is empty.")
    like, label = options.like_schema, options.label_name
    delimiter = max(tops, key=lambda mark: np.median([len(cells) for _, cells in tops[mark]]))
    width = max(len(_trimmed(cells)) for _, cells in tops[delimiter])
    (start, first), *rest = [row for row in tops[delimiter] if len(row[1]) >= width]
    base = _counts_from(first[:width])
    # Where the training table had no header, 1,2,3 is more likely a sample.
    if base == 0 or (base == 1 and not like):
        note(f"{path}: line {start} is read as a header that numbers the columns from {base}.")
        return Header(delimiter, start + 1, first[:width], base)
    headless = _is_data(first[:width], [cells for _, cells in rest])
    by_place = label.isdecimal() and (int(label[:9]) <= width or label not in first)
    if like.has_numbered_columns if like else headless and by_place:
        if options.labelled:
            note(f"{path} is read as having no header, so line {start} is its first sample.")
        places = range(1, 1 + (len(first) if like else width))
        return Header(delimiter, start, list(map(str, places)), counts_from=1)
    names = [label, *(column.name for column in (like.columns if like else ()))]
    wanted = {name.strip().lower() for name in names}
    found = [
        (len(wanted & set(map(str.lower, cells))), mark, line, _trimmed(cells))
        for mark, top in tops.items()
        for line, cells in top
    ]
    count, mark, line, header = max(found, key=lambda candidate: candidate[0])
    if count and not by_place:
        # In a table of one column, a comma can only be part of a number.
        return Header(mark if header[1:] else ";", line + 1, header)
    if headless:
        advice = f"Name the label by its place, such as --label-column {width} for the last"
        raise InputError(f"{path} has no header. {'Give it one' if like else advice}.")
    if by_place:
        note(f"{path}: line {start} is read as the header.")
    return Header(delimiter, start + 1, _trimmed(first))


def _counts_from(row: list[str]) -> int | None:
    """pandas and spreadsheets number the columns that have no names, perhaps after an index."""
    names = row if row[0] else row[1:]
    counts = (b for b in (0, 1) if names == [str(b + place) for place in range(len(names))])
    return next(counts, None) if names[1:] else None


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """Whether the first row is like the others."""

    def is_number(cell: str) -> bool:
        return any(read_number(cell, mark) is not None for mark in ".,")

    def is_value(cell: str) -> bool:
        return is_number(cell) or cell.lower() in GAPS

    columns = list(zip(first, *rest, strict=False))
    titles = sum(
        not is_value(top) and all(map(is_value, below)) for top, *below in columns if below
    )
    repeats = any(top and top in below for top, *below in columns)
    return sum(map(is_number, first)) > titles or (repeats and not titles)
