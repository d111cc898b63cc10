"""Reading a Parquet file, whose size on disk says little about its size in memory."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedpace.data_prep import limits
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.readers import from_arrow

BATCH_BYTES = 2**28


def read_parquet(path: Path) -> RawTable:
    """Read a Parquet file, after checking that it fits in memory."""
    try:
        with pq.ParquetFile(path) as file:
            _check_size(path, file.metadata)
            table = file.read()
    except pa.ArrowException as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    # These are the columns in which pandas stores an unnamed index.
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return from_arrow(str(path), table.drop_columns(index))


def _check_size(path: Path, metadata: Any) -> None:
    limits.check_cells(path, metadata.num_rows, metadata.num_columns)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    sizes, texts = [], {}
    for column_index in range(metadata.num_columns):
        chunks, width = (
            [g.column(column_index) for g in groups],
            metadata.schema.column(column_index).length,
        )
        stored = [chunk.total_uncompressed_size for chunk in chunks]
        sizes.append(max(sum(stored), max(4, width) * sum(chunk.num_values for chunk in chunks)))
        if chunks and chunks[0].physical_type == "BYTE_ARRAY":
            texts[column_index] = chunks
    limits.check_table(f"{path}, unpacked,", size := sum(sizes))
    for column_index, chunks in texts.items():
        size -= sizes[column_index]
        for piece in _text_sizes(path, chunks):
            limits.check_table(f"{path}, unpacked,", size := size + piece)


def _text_sizes(path: Path, chunks: list[Any]) -> Any:
    """Yield the unpacked size of each batch of a text column, in which repeats are stored once."""
    column, rows = chunks[0].path_in_schema, 2**16
    # Arrow cannot keep texts that are stored by their differences in a dictionary.
    is_delta = any("DELTA" in encoding for chunk in chunks for encoding in chunk.encodings)
    if is_delta:
        rows = max(16, BATCH_BYTES // max(chunk.total_uncompressed_size for chunk in chunks))
    with pq.ParquetFile(path, read_dictionary=None if is_delta else [column]) as file:
        for batch in file.iter_batches(rows, columns=[column]):
            yield sum(map(_unpacked_size, batch.columns))


def _unpacked_size(array: Any) -> int:
    if pa.types.is_dictionary(array.type):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_size, array.flatten()))
    return _unpacked_size(array.values) if pa.types.is_nested(array.type) else int(array.nbytes)
