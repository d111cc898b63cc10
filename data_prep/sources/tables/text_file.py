"""A CSV file as people and spreadsheets save it, with a header or without."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from common.console import warn
from common.data.cells import DELIMITERS, ROWS_ABOVE_HEADER, read_number, read_rows
from common.errors import InputError
from data_prep import limits
from data_prep.files import open_text
from data_prep.options import PrepareOptions
from data_prep.sources.tables.columns import GAPS, RawTable

Row = tuple[int, list[str]]
CELLS_AT_ONCE = 2**20


def read_text_table(path: Path, options: PrepareOptions) -> RawTable:
    """With no header, the columns are called 1, 2 and so on."""
    limits.check_size(path, path.stat().st_size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    delimiter, first_line, header = _find_header(path, options)
    rows, width, size = _checked_rows(path, delimiter, first_line, header), len(header), 0
    lines: list[int] = []
    blocks: list[list[pa.Array]] = []
    while block := list(islice(rows, max(1, CELLS_AT_ONCE // width))):
        lines += (line for line, _ in block)
        columns = zip(*(cells[:width] for _, cells in block), strict=True)
        blocks.append([pa.array(column, pa.string()) for column in columns])
        size += 4 * width * len(block)
        limits.check_size(path, size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    if not lines:
        raise InputError(f"{path} has a header and no rows.")
    if not header[0]:
        warn(f"{path}: the first column has no name, so it is not taken as a feature.")
    named = zip(header, zip(*blocks, strict=True), strict=True)
    whole = [(name, pa.concat_arrays(parts)) for name, parts in named if name]
    return RawTable(str(path), whole, np.array(lines), delimiter)


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    with open_text(path) as file:
        yield from read_rows(file, delimiter)


def _checked_rows(path: Path, delimiter: str, first_line: int, header: list[str]) -> Iterator[Row]:
    width = len(header)
    unnamed = [column for column in range(1, width) if not header[column]]
    for line, cells in _rows(path, delimiter):
        if line < first_line:
            continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cells, and the table {width}."
            )
        if any(cells[column] for column in unnamed):
            raise InputError(f"{path}, line {line}: a value is in a column with no name.")
        yield line, cells


def _find_header(path: Path, options: PrepareOptions) -> tuple[str, int, list[str]]:
    """The delimiter, the first line of data and the columns' names. The header is the row that
    names the label column, or the most of a schema's columns."""
    tops = {mark: list(islice(_rows(path, mark), ROWS_ABOVE_HEADER)) for mark in DELIMITERS}
    if not tops[","]:
        raise InputError(f"{path} is empty.")
    like, label = options.like_schema, options.label_name
    names = [label, *(column.name for column in (like.columns if like else ()))]
    wanted = {name.strip().lower() for name in names}
    delimiter = max(tops, key=lambda mark: np.median([len(cells) for _, cells in tops[mark]]))
    width = max(len(_trimmed(cells)) for _, cells in tops[delimiter])
    body = [row for row in tops[delimiter] if len(row[1]) >= width]
    headless = _is_data(body[0][1][:width], [cells for _, cells in body[1:]])
    is_place = label.isdecimal() and (int(label[:9]) <= width + 1 or label not in body[0][1])
    if headless and is_place and all(name.isdecimal() for name in wanted):
        if options.labelled:
            warn(f"{path} is read as having no header, so line {body[0][0]} is its first sample.")
        return delimiter, body[0][0], _positions(width, options)
    found = [
        (len(wanted & set(map(str.lower, cells))), mark, line, cells)
        for mark, top in tops.items()
        for line, cells in top
    ]
    count, mark, line, cells = max(found, key=lambda candidate: candidate[0])
    if count and not is_place:
        return mark, line + 1, _trimmed(cells)
    if headless:
        advice = f"Name the label by its place, such as --label-column {width} for the last"
        raise InputError(f"{path} has no header. {'Give it one' if like else advice}.")
    return delimiter, body[0][0] + 1, _trimmed(body[0][1])


def _positions(width: int, options: PrepareOptions) -> list[str]:
    like = options.like_schema
    if like and not options.labelled and len(like.columns) == width:
        return [column.name for column in like.columns]
    return [str(place + 1) for place in range(width)]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """Whether the first row is like the others."""

    def is_number(cell: str) -> bool:
        return any(read_number(cell, mark) is not None for mark in ".,")

    def is_value(cell: str) -> bool:
        return is_number(cell) or cell.lower() in GAPS

    # pandas and spreadsheets number the columns that have no names.
    if any(first == [str(start + place) for place in range(len(first))] for start in (0, 1)):
        return False
    columns = list(zip(first, *rest, strict=False))
    if rest and any(not is_value(top) and all(map(is_value, below)) for top, *below in columns):
        return False
    return any(chain(map(is_number, first), (top and top in below for top, *below in columns)))
