"""Parsing CSV files as people and spreadsheets write them: encodings, rows and numbers."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

DELIMITERS = ",;\t|"
ROWS_ABOVE_HEADER = 20
LINE_BYTES = 4_000_000
TOTALS = ("total", "totals", "sum", "grand total")
CHUNK_BYTES = 2**16
# What spreadsheets save in. With more code pages, a few accents are often taken for another script.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]

_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:[%s]\d{3})+"
_EITHER_MARK = re.compile(_THOUSANDS % ".,")
_GROUPED = {
    mark: re.compile(_THOUSANDS % f"{group} '\u00a0\u202f" + rf"(?:\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


class AmbiguousDecimalError(ValueError):
    """No number in the file shows whether a mark is for decimals or for thousands."""


def encoding_of(chunks: Iterable[bytes]) -> str:
    """Detect a file's encoding from its first chunk that is not plain ASCII."""
    for chunk in chunks:
        if not chunk.isascii() or b"\0" in chunk:
            import chardet

            return chardet.detect(chunk, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    return "utf-8"


def read_rows(
    lines: Iterable[str], delimiter: str, keep_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and stripped cells."""
    # An accent can be typed in two ways, which must not make two users or classes.
    lines = (unicodedata.normalize("NFC", line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) or keep_empty:
            yield reader.line_num, cells


def read_number(cell: str, mark: str) -> float | None:
    """Parse a finite number with the decimal mark `mark`, or return None."""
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


def is_number(cell: str) -> bool:
    """Return whether the cell is a number under either decimal mark."""
    return any(read_number(cell, mark) is not None for mark in ".,")


def decimal_mark(numbers: Iterable[tuple[int, str]], delimiter: str) -> str:
    """Return the decimal mark of the first (line, cell) pair that can be read in only one way."""
    ambiguity = None
    for line, cell in numbers:
        marks = [mark for mark in ".," if read_number(cell, mark) is not None]
        if len(marks) == 1 or ("." in cell and marks and delimiter == ","):
            return marks[0]
        if not ambiguity and _EITHER_MARK.fullmatch(cell):
            ambiguity = f"line {line}: {cell!r} could be a fraction or thousands"
    if ambiguity:
        raise AmbiguousDecimalError(ambiguity)
    return "."
