"""Tables that have types already: Parquet files, and data frames in memory."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep import limits
from data_prep.sources.tables.columns import RawTable


def read_parquet(path: Path) -> RawTable:
    with pq.ParquetFile(path) as file:
        size = 4 * file.metadata.num_rows * file.metadata.num_columns
        limits.check_size(path, size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
        table = file.read()
    # pandas stores an index that has no name so.
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return _raw(str(path), table.drop_columns(index))


def read_frame(name: str, frame: Any) -> RawTable:
    """pandas's, or whatever Arrow can make a table of, such as a dictionary of columns."""
    if not hasattr(frame, "reset_index"):
        return _raw(name, pa.table(frame))
    frame = frame.reset_index(drop=not any(frame.index.names))
    columns = [_series(series) for _, series in frame.items()]
    return _raw(name, pa.table(columns, names=list(map(str, frame.columns))))


def _series(series: Any) -> Any:
    if hasattr(series, "cat") and hasattr(series.cat.categories, "left"):
        # The bins of pandas's cut.
        series = series.cat.rename_categories(str)
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # Numbers among words.
        return pa.array(list(map(str, series)), mask=series.isna().to_numpy())


def _raw(name: str, table: Any) -> RawTable:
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
