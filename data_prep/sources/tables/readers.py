"""Reading a table from a file of any format, or from a data frame."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.files import suffix, wrap_read_errors
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.grid import TextFile, read_grid
from fedpace.data_prep.splits import SplitId

WORKBOOKS, PARQUET, JSON_LINES = (".xlsx", ".xlsm"), (".parquet", ".pq"), (".jsonl", ".ndjson")


def read_tables(path: Path, options: PrepareOptions) -> list[tuple[RawTable, SplitId | None]]:
    """Read a file's table, or a table for each split from a workbook with such sheets.

    The readers of workbooks and Parquet are imported only when needed, since that is slow.
    """
    kind = suffix(path)
    if options.sheet and kind not in WORKBOOKS:
        raise InputError(f"--sheet is for workbooks, and {path} is not one. Remove the flag.")
    if options.encoding and kind in (*WORKBOOKS, *PARQUET):
        raise InputError(f"--encoding is for text files, and {path} is not one. Remove the flag.")
    with wrap_read_errors(path):
        if kind in WORKBOOKS:
            from fedpace.data_prep.sources.tables.workbook import read_workbook

            return read_workbook(path, options)
        if kind in PARQUET:
            from fedpace.data_prep.sources.tables.parquet import read_parquet

            return [(read_parquet(path), None)]
        if kind in JSON_LINES:
            return [(read_json_lines(path, options), None)]
        return [(read_grid(TextFile(path, options), options), None)]


def read_json_lines(path: Path, options: PrepareOptions) -> RawTable:
    """Read a file with a JSON object on each line. A key that a line lacks is a missing value."""
    file, lines = TextFile(path, options), list[int]()
    columns: dict[str, list[Any]] = {}
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := from_json(line), dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            raise ValueError(f"line {number} is not a row of JSON Lines: {error}") from None
        if row.keys() - columns.keys():
            limits.check_cells(path, file.line_count, len(columns | row))
            columns |= {key: [None] * len(lines) for key in row if key not in columns}
        for key, cells in columns.items():
            cells.append(row.get(key))
        lines.append(number)
    table = from_arrow(str(path), pa.table({key: _array(cells) for key, cells in columns.items()}))
    return RawTable(table.name, table.columns, np.array(lines))


def read_frame(name: str, frame: Any) -> RawTable:
    """Read a pandas frame, or anything that Arrow can make a table of, such as a dictionary."""
    if not hasattr(frame, "reset_index"):
        return from_arrow(name, pa.table(frame))
    frame = frame.reset_index(drop=not any(frame.index.names))
    columns = [_series(series) for _, series in frame.items()]
    return from_arrow(name, pa.table(columns, names=list(map(str, frame.columns))))


def _series(series: Any) -> Any:
    if hasattr(series, "cat") and hasattr(series.cat.categories, "left"):
        # The bins of pandas's cut.
        series = series.cat.rename_categories(str)
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # Numbers among words.
        return pa.array(list(map(str, series)), mask=series.isna().to_numpy())


def _array(cells: list[Any]) -> Any:
    try:
        return pa.array(cells)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array([None if cell is None else str(cell) for cell in cells])


def from_arrow(name: str, table: Any) -> RawTable:
    """Convert an Arrow table, noting which columns are categorical."""
    if not table.num_rows:
        raise ValueError("it has no rows")
    columns, categorical = [], set()
    for title, column in zip(table.column_names, table.columns, strict=True):
        cells = column.combine_chunks()
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
            categorical.add(title.strip())
        columns.append((title.strip(), cells))
    numbered = all(title.isdecimal() and len(title) < 4 for title, _ in columns) or all(
        title == str(index) for index, (title, _) in enumerate(columns)
    )
    return RawTable(
        name, columns, counts_from=0 if numbered else None, categorical=frozenset(categorical)
    )
