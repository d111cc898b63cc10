"""A column of encoded images, as Hugging Face's datasets store them in Parquet."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from fedpace.data_prep.sources.image_files import EncodedImages
from fedpace.data_prep.sources.tables.joined import Table, TableColumn


class ColumnOfImages(EncodedImages):
    def __init__(self, table: Table, column: TableColumn) -> None:
        self.path = Path(table.name)
        self.names = [table.place(row) for row in range(table.rows)]
        self._rows = {name: row for row, name in enumerate(self.names)}
        arrays = [_bytes_of(array).cast(pa.large_binary()) for array in column.arrays]
        self._images = pa.chunked_array(arrays)

    def read(self, name: str) -> bytes:
        if (image := self._images[self._rows[name]].as_py()) is None:
            raise ValueError("the table does not hold this image's bytes")
        return bytes(image)


def holds_images(column: TableColumn) -> bool:
    array = _bytes_of(column.arrays[0])
    if not (pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type)):
        return False
    # Some programs store plain text as bytes.
    return pa.types.is_struct(column.type) or any(
        b"\0" in cell for cell in array.drop_null()[:1].to_pylist()
    )


def _bytes_of(array: Any) -> Any:
    is_wrapped = pa.types.is_struct(array.type) and "bytes" in array.type.names
    return array.field("bytes") if is_wrapped else array
