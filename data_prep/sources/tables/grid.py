"""From rows of text, as people and spreadsheets save them, to a table's columns."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpace.common.console import note
from fedpace.common.data.cells import TOTALS
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.header import Grid, Header, Row, find_header

CELLS_AT_ONCE = 2**18
# What pandas calls the first column, where a file gives it no name.
UNNAMED = "Unnamed: 0"


def read_grid(grid: Grid, options: PrepareOptions) -> RawTable:
    """With no header, the columns are called 1, 2 and so on."""
    header = find_header(grid, options)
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
        raise InputError(f"{grid.name} has a header and no rows.")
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
    """Predictions must line up with the rows, so there a row of empty cells counts, unless only
    such rows follow it."""
    width, empty, repeats = len(header.names), list[Row](), list[int]()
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
                f"{grid.name}, line {line}: the row has {len(cells)} cells, and the table {width}."
            )
        if unnamed and any(cells[column] for column in unnamed):
            raise InputError(f"{grid.name}, line {line}: a value is in a column with no name.")
        if titles and cells[0] == titles[0] and cells[:width] == titles:
            repeats.append(line)
            continue
        if empty:
            yield from empty
            empty.clear()
        yield line, cells
    if repeats:
        more = f" and {len(repeats) - 1:,} more" * (len(repeats) > 1)
        note(f"{grid.name}: the header comes again on line {repeats[0]}{more}, and is passed over.")
