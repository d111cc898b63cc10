"""Reading the sheets of an Excel workbook as rows of text."""

import re
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from typing_extensions import override

from fedpace.common.console import note
from fedpace.common.data.cells import ROWS_ABOVE_HEADER
from fedpace.common.errors import InputError, suggest, summarize_error
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.sources.tables.grid import Grid, Row, read_grid
from fedpace.data_prep.splits import SplitId, detect_split

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')


@dataclass
class Worksheet(Grid):
    """One sheet of a workbook. A cell that is merged downwards is repeated in all its rows."""

    name: str
    sheet: Any
    delimiters = ";"

    @override
    def rows(self, delimiter: str = "", keep_empty: bool = False) -> Iterator[Row]:
        # Some programs write a wrong size, past which cells would be lost.
        self.sheet.reset_dimensions()
        width, carried = 0, dict[int, tuple[str, int]]()
        for line, values in enumerate(self.sheet.iter_rows(values_only=True), start=1):
            width = max(width, len(values))
            limits.check_cells(self.name, line, width)
            cells = [*map(_text, values), *[""] * (width - len(values))]
            carried = {index: merged for index, merged in carried.items() if merged[1] >= line}
            for index, (text, _) in carried.items():
                cells[index] = text
            carried |= {p: (cells[p], last) for p, last in self._merged.get(line, []) if p < width}
            if any(cells) or keep_empty:
                yield line, cells

    @cached_property
    def _merged(self) -> dict[int, list[tuple[int, int]]]:
        """The column and last line of each vertically merged cell, by its first line. openpyxl
        reports these only if it holds the whole sheet in memory."""
        found, tail = defaultdict[int, list[tuple[int, int]]](list), b""
        with self.sheet._get_source() as xml:
            while chunk := xml.read(2**20):
                for reference in _MERGED.findall(tail + chunk):
                    column, first, _, last = range_boundaries(reference.decode())
                    found[first] += [(column - 1, last)] * (last > first)
                tail = chunk[-100:]
        return found


def read_workbook(path: Path, options: PrepareOptions) -> list[tuple[RawTable, SplitId | None]]:
    """Read the sheet that holds the table, or several sheets if their names form a split."""
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    limits.check_size(f"{path}, unpacked,", size, limits.WORKBOOK_BYTES, "Save it as CSV.")
    # The warnings are about styles and the like.
    with warnings.catch_warnings(action="ignore"):
        try:
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
                sheets = {
                    s.title: Worksheet(f"{path}, sheet {s.title}", s) for s in book.worksheets
                }
                chosen = _chosen(path, sheets, options)
                tables = [
                    (read_grid(sheets[name], options), split_id)
                    for name, split_id in chosen.items()
                ]
        except (KeyError, IndexError, TypeError, SyntaxError) as error:
            raise ValueError(
                f"it is damaged, or not a workbook ({summarize_error(error)})"
            ) from None
    # Its numbers have no decimal mark that could be in doubt.
    return [(replace(table, delimiter=None), split_id) for table, split_id in tables]


def _chosen(path: Path, sheets: dict[str, Worksheet], options: PrepareOptions) -> dict[str, Any]:
    if wanted := options.sheet:
        if not (same := [name for name in sheets if name.casefold() == wanted.casefold()]):
            raise InputError(f"{path} has no sheet {wanted!r}. {suggest(wanted, sheets)}")
        return {same[0]: None}
    tops = {name: list(islice(sheet.rows(), ROWS_ABOVE_HEADER)) for name, sheet in sheets.items()}
    filled = [name for name in sheets if tops[name]] or list(sheets)[:1]
    like = options.like_schema
    key = like.columns[0].name if like and like.columns else options.label_name
    fitting = [n for n in filled if any(key.lower() in map(str.lower, row) for _, row in tops[n])]
    if len(fitting := fitting or filled) == 1:
        if filled[1:]:
            note(f"{path}: the sheet {fitting[0]!r} is read. --sheet names another.")
        return {fitting[0]: None}
    if split := detect_split(path, fitting):
        return {name: parsed.split_id for name, parsed in sorted(split.items(), key=lambda n: n[1])}
    raise InputError(f"{path} has the sheets {', '.join(fitting[:12])}. Name one with --sheet.")


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
