"""Reading a file of any format that holds a table."""

from pathlib import Path

from fedpace.common.errors import InputError
from fedpace.data_prep.files import blame, suffix
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.frames import read_json_lines
from fedpace.data_prep.sources.tables.grid import read_grid
from fedpace.data_prep.sources.tables.text_file import TextFile
from fedpace.data_prep.splits import Side

WORKBOOKS, PARQUET, JSON_LINES = (".xlsx", ".xlsm"), (".parquet", ".pq"), (".jsonl", ".ndjson")


def read_tables(path: Path, options: PrepareOptions) -> list[tuple[RawTable, Side | None]]:
    """One, unless it is a workbook with a sheet for each side. Each reader is imported only if it
    is needed, since that takes a while."""
    kind = suffix(path)
    if options.sheet and kind not in WORKBOOKS:
        raise InputError(f"--sheet is for workbooks, and {path} is none.")
    if options.encoding and kind in (*WORKBOOKS, *PARQUET):
        raise InputError(f"--encoding is for text files, and {path} is none.")
    with blame(path):
        if kind in WORKBOOKS:
            from fedpace.data_prep.sources.tables.workbook import read_workbook

            return read_workbook(path, options)
        if kind in PARQUET:
            from fedpace.data_prep.sources.tables.parquet import read_parquet

            return [(read_parquet(path), None)]
        if kind in JSON_LINES:
            return [(read_json_lines(path, options), None)]
        return [(read_grid(TextFile.scan(path, options), options), None)]
