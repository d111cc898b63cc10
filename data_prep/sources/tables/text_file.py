"""A CSV file as people and spreadsheets save it, with a header or without."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.console import warn
from common.data.cells import TOTALS
from common.errors import InputError
from data_prep import limits
from data_prep.options import PrepareOptions
from data_prep.sources.tables.columns import RawTable
from data_prep.sources.tables.header import Row, find_header, rows_of

CELLS_AT_ONCE = 2**20


def read_text_table(path: Path, options: PrepareOptions) -> RawTable:
    """With no header, the columns are called 1, 2 and so on."""
    limits.check_size(path, path.stat().st_size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    delimiter, first_line, header, counts_from = find_header(path, options)
    rows = _checked_rows(path, delimiter, first_line, header, keep_empty=not options.labelled)
    width, size = len(header), 0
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
    title = blocks[-1][0][-1].as_py()
    is_alone = sum(pc.sum(pc.equal(block[0], title)).as_py() for block in blocks) == 1
    if title.casefold().rstrip(":") in TOTALS and is_alone:
        raise InputError(f"{path}, line {lines[-1]} looks like a total. Delete or rename that row.")
    if not header[0]:
        warn(f"{path}: the first column has no name, so it is not taken as a feature.")
    named = zip(header, zip(*blocks, strict=True), strict=True)
    whole = [(name, pa.concat_arrays(parts)) for name, parts in named if name]
    return RawTable(str(path), whole, np.array(lines), delimiter, counts_from)


def _checked_rows(
    path: Path, delimiter: str, first_line: int, header: list[str], keep_empty: bool
) -> Iterator[Row]:
    """Predictions must line up with the rows, so there a row of empty cells counts, unless only
    such rows follow it."""
    width, empty = len(header), list[Row]()
    unnamed = [column for column in range(1, width) if not header[column]]
    for line, cells in rows_of(path, delimiter, keep_empty):
        if line < first_line:
            continue
        if not any(cells):
            empty += [(line, [""] * width)] * (max(1, len(cells)) >= width)
            continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cells, and the table {width}."
            )
        if any(cells[column] for column in unnamed):
            raise InputError(f"{path}, line {line}: a value is in a column with no name.")
        yield from [*empty, (line, cells)]
        empty.clear()
