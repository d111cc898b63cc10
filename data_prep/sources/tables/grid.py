"""Reading CSV files and other rows of text as a table: the delimiter, the header and the cells."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import override

from fedpace.common.console import note
from fedpace.common.data.cells import (
    CHUNK_BYTES,
    DELIMITERS,
    LINE_BYTES,
    ROWS_ABOVE_HEADER,
    TOTALS,
    encoding_of,
    is_number,
    read_rows,
)
from fedpace.common.errors import InputError, short_list
from fedpace.data_prep import limits
from fedpace.data_prep.files import open_bytes
from fedpace.data_prep.missing import MISSING_MARKERS
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable

Row = tuple[int, list[str]]

CELLS_AT_ONCE = 2**18
# What pandas calls the first column, where a file gives it no name.
UNNAMED = "Unnamed: 0"


class Grid(ABC):
    """Rows of text that may have a title or lack a header: a CSV file, or a workbook's sheet."""

    name: str
    delimiters: str
    line_count = 0
    """The number of lines, or 0 if only reading can tell."""

    @abstractmethod
    def rows(self, delimiter: str, keep_empty: bool = False) -> Iterator[Row]:
        """Yield each row's line number and cells."""


class TextFile(Grid):
    """A text file that holds a table, with the encoding that it was saved in."""

    delimiters = DELIMITERS

    def __init__(self, path: Path, options: PrepareOptions) -> None:
        """Detect the encoding, and check the size limits before any line is held in memory."""
        size = lines = unended = 0
        for chunk in _chunks(path):
            limits.check_table(f"{path}, unpacked,", size := size + len(chunk))
            ends = chunk.count(b"\n") or chunk.count(b"\r")
            lines, unended = lines + ends, 0 if ends else unended + len(chunk)
            if unended > LINE_BYTES:
                raise InputError(
                    f"{path}, line {lines + 1} is over the limit of {LINE_BYTES // 10**6} MB. A "
                    "table has one row on each line."
                )
        encoding = options.encoding or encoding_of(_chunks(path))
        if not (options.encoding or encoding.lower().startswith("utf-8")):
            note(f"{path} is read as {encoding}. --encoding names another.")
        self.path, self.name, self.encoding, self.line_count = path, str(path), encoding, lines + 1

    def lines(self) -> Iterator[str]:
        """Yield the decoded lines."""
        try:
            with io.TextIOWrapper(open_bytes(self.path), self.encoding, newline="") as file:
                # Files that were joined end to end have a byte order mark each.
                yield from (line.removeprefix("\ufeff") for line in file)
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not all {self.encoding} text. Give its encoding with --encoding."
            ) from error

    @override
    def rows(self, delimiter: str, keep_empty: bool = False) -> Iterator[Row]:
        return read_rows(self.lines(), delimiter, keep_empty)


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


class Header(NamedTuple):
    """A table's delimiter and column names, and where its data starts."""

    delimiter: str
    first_line: int
    """The line of the first data row."""
    names: list[str]
    counts_from: int | None = None
    """The first column's number, if the names are only numbers."""


def _find_header(grid: Grid, options: PrepareOptions) -> Header:
    """Find the header, which is the row that names the label or the most of a schema's columns."""
    path = grid.name
    tops = {sep: list(islice(grid.rows(sep), ROWS_ABOVE_HEADER)) for sep in grid.delimiters}
    if not (tops := {sep: top for sep, top in tops.items() if top}):
        raise InputError(f"{path} is empty. Check the path.")
    like, label = options.like_schema, options.label_name
    label = label.partition(",")[0] if label.replace(",", "").isdecimal() else label
    delimiter = max(tops, key=lambda sep: np.median([len(cells) for _, cells in tops[sep]]))
    width = max(len(_trimmed(cells)) for _, cells in tops[delimiter])
    (start, first), *rest = [row for row in tops[delimiter] if len(row[1]) >= width]
    base = _counts_from(first[:width])
    # Where the training table had no header, 1,2,3 is more likely a sample.
    if base == 0 or (base == 1 and not like):
        note(f"{path}: line {start} is read as a header that numbers the columns from {base}.")
        return Header(delimiter, start + 1, first[:width], base)
    lacks_header = _is_data(first[:width], [cells for _, cells in rest])
    by_position = label.isdecimal() and (int(label[:9]) <= width or label not in first)
    if like.has_numbered_columns if like else lacks_header and by_position:
        if options.labelled:
            note(f"{path} is read as having no header, so line {start} is its first sample.")
        indices = range(1, 1 + (len(first) if like else width))
        return Header(delimiter, start, list(map(str, indices)), counts_from=1)
    names = [
        *options.label_names,
        *label.split(","),
        *(column.name for column in (like.columns if like else ())),
    ]
    wanted = {name.strip().lower() for name in names}
    found = [
        (len(wanted & set(map(str.lower, cells))), sep, line, _trimmed(cells))
        for sep, top in tops.items()
        for line, cells in top
    ]
    count, sep, line, header = max(found, key=lambda match: match[0])
    if count and not by_position:
        # In a table of one column, a comma can only be part of a number.
        return Header(sep if header[1:] else ";", line + 1, header)
    if lacks_header:
        advice = f"Name the label by position, such as --label-column {width} for the last"
        raise InputError(f"{path} has no header. {'Give it one' if like else advice}.")
    if by_position:
        note(f"{path}: line {start} is read as the header.")
    return Header(delimiter, start + 1, _trimmed(first))


def _counts_from(row: list[str]) -> int | None:
    """Return 0 or 1 if the row only numbers the columns from there, as pandas and Excel do."""
    names = row if row[0] else row[1:]
    counts = (b for b in (0, 1) if names == [str(b + index) for index in range(len(names))])
    return next(counts, None) if names[1:] else None


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """Return whether the first row looks like the others, and so is not a header."""

    def is_value(cell: str) -> bool:
        return is_number(cell) or cell.lower() in MISSING_MARKERS

    columns = list(zip(first, *rest, strict=False))
    titles = sum(
        not is_value(top) and all(map(is_value, below)) for top, *below in columns if below
    )
    repeats = any(top and top in below for top, *below in columns)
    return sum(map(is_number, first)) > titles or (repeats and not titles)


def read_grid(grid: Grid, options: PrepareOptions) -> RawTable:
    """Read rows of text as a table. Without a header, the columns are named 1, 2 and so on."""
    header = _find_header(grid, options)
    width, size = len(header.names), 0
    limits.check_cells(grid.name, grid.line_count, width)
    rows = _checked_rows(grid, header, keep_empty=not options.labelled)
    lines: list[int] = []
    columns: list[list[pa.Array]] = [[] for _ in range(width)]
    while block := list(islice(rows, max(16, CELLS_AT_ONCE // width))):
        lines += (line for line, _ in block)
        for parts, cells in zip(columns, zip(*(c for _, c in block), strict=False), strict=False):
            parts.append(pa.array(cells, pa.string()))
            size += parts[-1].buffers()[2].size
        limits.check_cells(grid.name, len(lines), width)
        limits.check_table(f"{grid.name}, unpacked,", size)
    if not lines:
        raise InputError(f"{grid.name} has a header and no rows. Add a row for each sample.")
    title = columns[0][-1][-1].as_py()
    is_alone = sum(pc.sum(pc.equal(part, title)).as_py() for part in columns[0]) == 1
    if title.casefold().rstrip(":") in TOTALS and is_alone:
        raise InputError(
            f"{grid.name}, line {lines[-1]} looks like a total. Delete or rename that row."
        )
    whole = [(name, pa.concat_arrays(columns.pop(0))) for name in header.names]
    index = [] if header.names[0] or header.counts_from is not None else [(UNNAMED, whole[0][1])]
    named = [(name, array) for name, array in whole if name]
    return RawTable(grid.name, named + index, np.array(lines), header.delimiter, header.counts_from)


def _checked_rows(grid: Grid, header: Header, keep_empty: bool) -> Iterator[Row]:
    """Yield the data rows, refusing those of the wrong width and skipping repeated headers.

    Predictions must line up with the rows, so `keep_empty` keeps empty rows, except at the end.
    """
    width, empty, repeats = len(header.names), list[Row](), list[str]()
    unnamed = [column for column in range(1, width) if not header.names[column]]
    titles = None if header.counts_from == 1 else header.names
    for line, cells in grid.rows(header.delimiter, keep_empty):
        if line < header.first_line:
            continue
        if not any(cells):
            empty += [(line, [""] * width)] * (max(1, len(cells)) >= width)
            continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{grid.name}, line {line}: the row has {len(cells)} cells, but the table has "
                f"{width} columns. Correct that row."
            )
        if unnamed and any(cells[column] for column in unnamed):
            raise InputError(
                f"{grid.name}, line {line}: a value is in a column with no name. Name the column."
            )
        if titles and cells[0] == titles[0] and cells[:width] == titles:
            repeats.append(str(line))
            continue
        if empty:
            yield from empty
            empty.clear()
        yield line, cells
    if repeats:
        note(f"{grid.name}: the header is repeated on line {short_list(repeats, 1)}, and skipped.")
