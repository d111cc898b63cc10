"""Files that a user wrote, such as a config or a fleet."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from common.data import cells
from common.errors import InputError
from common.text_encoding import CHUNK_BYTES, encoding_of

TEXT_BYTES = 256 * 10**6


def read_text(path: Path, limit: int = TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            if len(data := file.read(limit + 1)) > limit:
                raise InputError(f"{path} is over the limit of {limit // 10**6} MB.")
        chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
        return io.TextIOWrapper(io.BytesIO(data), encoding_of(chunks)).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one encoding. Save it as UTF-8.") from error


@dataclass(frozen=True)
class CsvFile:
    """One whose columns have known names."""

    path: Path
    delimiter: str
    header: list[str]
    rows: list[tuple[int, dict[str, str]]]
    """Each with its line's number, and without its empty cells."""

    @classmethod
    def read(cls, path: Path, kind: str, needed: str, known: Collection[str], limit: int) -> Self:
        """The header is the first row that names `needed`, which also settles the delimiter."""
        text = read_text(path)
        if re.search(rf"^[^\n]{{{cells.LINE_BYTES}}}", text, re.MULTILINE):
            raise InputError(f"{path} has a line of over {cells.LINE_BYTES:,} characters.")
        try:
            for delimiter in cells.DELIMITERS:
                lines = cells.read_rows(io.StringIO(text), delimiter)
                for _, row in islice(lines, cells.ROWS_ABOVE_HEADER):
                    header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]
                    if needed not in header:
                        continue
                    _check_header(path, header, kind, known)
                    while not header[-1]:
                        header.pop()
                    if len(rows := list(islice(lines, limit + 1))) > limit:
                        raise InputError(f"{path} has more than {limit:,} rows.")
                    given = [(n, _by_column(f"{path}, line {n}", header, row)) for n, row in rows]
                    return cls(path, delimiter, header, given)
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}.") from error
        raise InputError(f"{path} has no header with the column {needed}.")

    def decimal_mark(self, numbers: Iterable[tuple[int, str]]) -> str:
        try:
            return cells.decimal_mark(numbers, self.delimiter)
        except cells.DoubtfulMarkError as error:
            remedy = "Write it with no mark, or one more digit."
            raise InputError(f"{self.path}, {error}. {remedy}") from error


def _check_header(path: Path, header: list[str], kind: str, known: Collection[str]) -> None:
    for name in filter(None, header):
        if name not in known:
            hint = f"The columns are {', '.join(known)}."
            raise InputError(f"{path}: {name!r} is no column of {kind}. {hint}")
        if header.count(name) > 1:
            raise InputError(f"{path} has the column {name} twice.")


def _by_column(where: str, header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) < len(header) or any(row[len(header) :]):
        raise InputError(f"{where}: the row has {len(row)} cells, and the header {len(header)}.")
    given = {column: cell for column, cell in zip(header, row, strict=False) if cell}
    if "" in given:
        raise InputError(f"{where}: {given['']!r} is in a column with no name.")
    return given
