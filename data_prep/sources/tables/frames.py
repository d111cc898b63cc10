"""Tables that have types already: data frames in memory, JSON Lines, and Arrow's own."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.text_file import TextFile


def read_json_lines(path: Path, options: PrepareOptions) -> RawTable:
    """An object on each line. A key that a line lacks is a gap."""
    file, lines = TextFile.scan(path, options), list[int]()
    columns: dict[str, list[Any]] = {}
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := from_json(line), dict):
                raise ValueError("it is no object")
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
    """pandas's, or whatever Arrow can make a table of, such as a dictionary of columns."""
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
        title == str(place) for place, (title, _) in enumerate(columns)
    )
    return RawTable(
        name, columns, counts_from=0 if numbered else None, categorical=frozenset(categorical)
    )
