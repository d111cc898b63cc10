"""A fleet as a CSV file: a header, then a row for each device or class of devices."""

import csv
import io
import re
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from common.config import Device
from common.config.typed_files import read_text
from common.data import cells
from common.errors import InputError, cause_of

_TEXTS = ("name", "classes", "user")
_FRACTIONS = ("share", "jitter", "availability", "dropout")


def read_fleet(path: Path) -> list[Device]:
    try:
        delimiter, header, rows = _table(path, read_text(path))
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from error
    given = [(line, _by_column(f"{path}, line {line}", header, row)) for line, row in rows]
    if not given:
        raise InputError(f"{path} has a header and no devices.")
    line, last = given[-1]
    if last.get("name", "").casefold() in cells.TOTALS and not last.get("user"):
        raise InputError(f"{path}, line {line} looks like a total. Delete or rename that row.")
    numbers = (
        (line, cell.rstrip("% \u00a0"))
        for line, row in given
        for column, cell in row.items()
        if column not in _TEXTS
    )
    try:
        mark = cells.decimal_mark(numbers, delimiter)
    except cells.DoubtfulMarkError as error:
        raise InputError(f"{path}, {error}. Write it with no mark, or one more digit.") from error
    return [_device(f"{path}, line {line}", row, mark) for line, row in given]


def _table(path: Path, text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The header is the first row that names step_rate, which also settles the delimiter."""
    for delimiter in cells.DELIMITERS:
        rows = cells.read_rows(io.StringIO(text), delimiter)
        for _, row in islice(rows, cells.ROWS_ABOVE_HEADER):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]
            if "step_rate" not in header:
                continue
            for name in filter(None, header):
                if name not in Device.model_fields:
                    hint = f"The columns are {', '.join(Device.model_fields)}."
                    raise InputError(f"{path}: {name!r} is no column of a fleet. {hint}")
                if header.count(name) > 1:
                    raise InputError(f"{path} has the column {name} twice.")
            while not header[-1]:
                header.pop()
            return delimiter, header, list(rows)
    raise InputError(f"{path} has no header with the column step_rate.")


def _by_column(where: str, header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) < len(header) or any(row[len(header) :]):
        raise InputError(f"{where}: the row has {len(row)} cells, and the header {len(header)}.")
    given = {column: cell for column, cell in zip(header, row, strict=False) if cell}
    if "" in given:
        raise InputError(f"{where}: {given['']!r} is in a column with no name.")
    return given


def _device(where: str, row: dict[str, str], mark: str) -> Device:
    fields: dict[str, Any] = {}
    for column, cell in row.items():
        percent = column in _FRACTIONS and cell.endswith("%")
        if column in _TEXTS:
            fields[column] = cell.removeprefix("'")
        elif (number := cells.read_number(cell[:-1].strip() if percent else cell, mark)) is None:
            raise InputError(f"{where}: {column} {cell!r} is not a number.")
        else:
            fields[column] = round(number / 100, 12) if percent else number
    try:
        return Device.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors()[0]
        column = str(error["loc"][0])
        found = f"{row[column]!r} {cause_of(error)}" if column in row else "is empty."
        raise InputError(f"{where}: {column} {found}") from errors
