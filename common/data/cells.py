"""Cells and numbers in CSV files, as people and spreadsheets write them."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

DELIMITERS = ",;\t|"
ROWS_ABOVE_HEADER = 20
LINE_BYTES = 4_000_000
TOTALS = ("total", "totals", "sum", "grand total")

_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:[%s]\d{3})+"
_EITHER_MARK = re.compile(_THOUSANDS % ".,")
_GROUPED = {
    mark: re.compile(_THOUSANDS % f"{group} '\u00a0\u202f" + rf"(?:\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


class DoubtfulMarkError(ValueError):
    """No number says whether this one's mark is for a fraction or for thousands."""


def read_rows(
    lines: Iterable[str], delimiter: str, keep_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with its line's number."""
    # An accent can be typed in two ways, which must not make two users or classes.
    lines = (unicodedata.normalize("NFC", line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) or keep_empty:
            yield reader.line_num, cells


def read_number(cell: str, mark: str) -> float | None:
    if not (mark == "." and cell.isascii() and "," not in cell and " " not in cell):
        cell = cell.replace("\u2212", "-")
        if _GROUPED[mark].fullmatch(cell):
            cell = re.sub(rf"[^-\d\{mark}]", "", cell)
        elif mark == "," and "." in cell:
            return None
        cell = cell.replace(mark, ".")
    try:
        number = float(cell)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in cell else None


def decimal_mark(numbers: Iterable[tuple[int, str]], delimiter: str) -> str:
    """From the first number that can be read in only one way. Each comes with its line."""
    doubt = None
    for line, cell in numbers:
        marks = [mark for mark in ".," if read_number(cell, mark) is not None]
        if len(marks) == 1 or ("." in cell and marks and delimiter == ","):
            return marks[0]
        if not doubt and _EITHER_MARK.fullmatch(cell):
            doubt = f"line {line}: {cell!r} could be a fraction or thousands"
    if doubt:
        raise DoubtfulMarkError(doubt)
    return "."
