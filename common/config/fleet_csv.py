"""Reading hand-written text files: configs, and the CSV files of fleets and availability traces."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from fedpace.common.config import Device
from fedpace.common.config.fleet import DEVICE_LIMIT
from fedpace.common.data import cells, dates
from fedpace.common.data.cells import CHUNK_BYTES, encoding_of
from fedpace.common.errors import InputError, cause_of

TEXT_BYTES = 256 * 10**6


def read_text(path: Path, limit: int = TEXT_BYTES) -> str:
    """Return a file's text in whatever encoding it has, refusing one over `limit` bytes."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(limit + 1)) > limit:
                raise InputError(f"{path} is over the limit of {limit // 10**6} MB. Shorten it.")
        chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
        return io.TextIOWrapper(io.BytesIO(data), encoding_of(chunks)).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one encoding. Save it as UTF-8.") from error


@dataclass(frozen=True)
class CsvFile:
    """A small CSV file whose columns have known names."""

    path: Path
    delimiter: str
    header: list[str]
    rows: list[tuple[int, dict[str, str]]]
    """Each row's line number, and its non-empty cells by column."""

    @classmethod
    def read(cls, path: Path, kind: str, required: str, known: Collection[str], limit: int) -> Self:
        """Read a file whose header is the first row, under any delimiter, that names `required`."""
        text = read_text(path)
        if re.search(rf"^[^\n]{{{cells.LINE_BYTES}}}", text, re.MULTILINE):
            raise InputError(
                f"{path} has a line of over {cells.LINE_BYTES:,} characters. Put each row on a "
                "line of its own."
            )
        try:
            for delimiter in cells.DELIMITERS:
                lines = cells.read_rows(io.StringIO(text), delimiter)
                for _, row in islice(lines, cells.ROWS_ABOVE_HEADER):
                    header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]
                    if required not in header:
                        continue
                    _check_header(path, header, kind, known)
                    while not header[-1]:
                        header.pop()
                    if len(rows := list(islice(lines, limit + 1))) > limit:
                        raise InputError(f"{path} has more than {limit:,} rows. Shorten it.")
                    given = [(n, _by_column(f"{path}, line {n}", header, row)) for n, row in rows]
                    return cls(path, delimiter, header, given)
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}.") from error
        raise InputError(f"{path} has no header with the column {required}. Add one.")

    def decimal_mark(self, numbers: Iterable[tuple[int, str]]) -> str:
        """Return the decimal mark that these (line, cell) pairs use."""
        try:
            return cells.decimal_mark(numbers, self.delimiter)
        except cells.AmbiguousDecimalError as error:
            remedy = "Write it without a separator, or with one more digit."
            raise InputError(f"{self.path}, {error}. {remedy}") from error


def _check_header(path: Path, header: list[str], kind: str, known: Collection[str]) -> None:
    for name in filter(None, header):
        if name not in known:
            hint = f"The columns are {', '.join(known)}."
            raise InputError(f"{path}: {name!r} is no column of {kind}. {hint}")
        if header.count(name) > 1:
            raise InputError(f"{path} has the column {name} twice. Keep one.")


def _by_column(where: str, header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) < len(header) or any(row[len(header) :]):
        raise InputError(
            f"{where}: the row has {len(row)} cells, but the header has {len(header)}. Correct it."
        )
    given = {column: cell for column, cell in zip(header, row, strict=False) if cell}
    if "" in given:
        raise InputError(f"{where}: {given['']!r} is in a column with no name. Name it.")
    return given


_TEXTS = ("name", "classes", "user", "host")
_FRACTIONS = ("share", "jitter", "availability", "dropout", "width")


def read_fleet(path: Path) -> list[Device]:
    """Read the devices of a fleet's CSV file."""
    file = CsvFile.read(path, "a fleet", "step_rate", Device.model_fields, DEVICE_LIMIT)
    given = file.rows
    if not given:
        raise InputError(f"{path} has a header and no devices. Add a row for each.")
    line, last = given[-1]
    if last.get("name", "").casefold() in cells.TOTALS and not last.get("user"):
        raise InputError(f"{path}, line {line} looks like a total. Delete or rename that row.")
    numbers = (
        (line, cell.rstrip("% \u00a0"))
        for line, row in given
        for column, cell in row.items()
        if column not in _TEXTS
    )
    mark = file.decimal_mark(numbers)
    return [_device(f"{path}, line {line}", row, mark) for line, row in given]


def _device(where: str, row: dict[str, str], mark: str) -> Device:
    fields: dict[str, Any] = {}
    for column, cell in row.items():
        percent = column in _FRACTIONS and cell.endswith("%")
        if column in _TEXTS or (column == "width" and "/" in cell):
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


DAY = 86_400
LONGEST_IN_DAYS = 31
ROW_LIMIT, SECONDS_LIMIT = 2_000_000, 10**9
_OWNERS, _ENDS = ("user", "device"), ("start", "end")
_TIME_OF_DAY = re.compile(r"(\d{1,2})(?=:|\s*[ap]m)(?::([0-5]\d))?(?::([0-5]\d))?\s*([ap]m)?", re.I)

Interval = tuple[float, float]
"""An interval's start and end, in seconds."""


class Trace(NamedTuple):
    """The intervals in which users or devices are available."""

    column: str
    """The column that the names come from: "user" or "device"."""
    intervals: dict[str, list[Interval]]
    """The intervals of each name. The empty name covers all who have no rows."""
    period: float
    """The seconds after which the trace repeats."""


def read_trace(path: Path, period: float | None) -> Trace:
    """Read an availability trace. Without a `period`, it follows from the times in the file."""
    file = CsvFile.read(path, "a trace", "start", (*_OWNERS, *_ENDS), ROW_LIMIT)
    if "end" not in file.header or set(_OWNERS) <= set(file.header):
        raise InputError(f"{path} should have the columns start and end, and user or device.")
    if not file.rows:
        raise InputError(f"{path} has a header and no times. Add a row for each interval.")
    line, last = file.rows[-1]
    if last.get("device", "").casefold() in cells.TOTALS:
        raise InputError(f"{path}, line {line} looks like a total. Delete or rename that row.")
    column = "user" if "user" in file.header else "device"
    seconds, implied_period = _seconds(file)
    period, intervals = period or implied_period, defaultdict(list)
    for (line, row), start, end in zip(file.rows, seconds[::2], seconds[1::2], strict=True):
        if not 0 <= start < end <= SECONDS_LIMIT:
            raise InputError(
                f"{path}, line {line}: from {row['start']} to {row['end']} is no stretch of time "
                f"between 0 and {SECONDS_LIMIT:,} s."
            )
        if start >= period or end - start > period:
            raise InputError(
                f"{path}, line {line} lies beyond fleet.trace_period = {period:g}. Raise the "
                "period, or remove the row."
            )
        intervals[row.get(column, "").removeprefix("'")].append((start, end))
    return Trace(column, intervals, period)


def _seconds(file: CsvFile) -> tuple[list[float], float]:
    """Return each row's start and end in turn, and the period that their format implies."""
    given = [(line, row.get(column, "")) for line, row in file.rows for column in _ENDS]
    first = given[0][1]
    if _TIME_OF_DAY.fullmatch(first):
        seconds = [_time_of_day(file.path, *cell) for cell in given]
        # An interval that ends before it starts runs past midnight.
        pairs = zip(seconds[::2], seconds[1::2], strict=True)
        return [t for a, b in pairs for t in (a % DAY, b + DAY * (b < a % DAY))], DAY
    if dates.DATE.fullmatch(first):
        return _from_midnight(file.path, _datetimes(file.path, given))
    mark, seconds = file.decimal_mark(given), []
    for line, cell in given:
        # With a leading zero it is most likely a time of day.
        if (number := cells.read_number(cell, mark)) is None or re.match(r"0\d", cell):
            raise _unreadable(file.path, line, cell)
        seconds.append(number)
    if min(seconds) >= SECONDS_LIMIT:
        raise InputError(
            f"{file.path} seems to hold Unix times. Give seconds from the run's start, or dates."
        )
    if _are_day_numbers(seconds):
        if all(number.is_integer() for number in seconds):
            raise InputError(
                f"{file.path}: {first} could be seconds or a spreadsheet's day number. Write "
                "dates (2026-03-31 22:30), or times of day (22:30)."
            )
        return _from_midnight(file.path, list(map(dates.from_day_number, seconds)))
    return seconds, max(seconds)


def _are_day_numbers(numbers: list[float]) -> bool:
    """Return whether these are a spreadsheet's day numbers.

    Read as seconds, they would make devices available only for moments, and only after hours.
    """
    low, high = dates.SPREADSHEET_DAYS
    longest = max(end - start for start, end in zip(numbers[::2], numbers[1::2], strict=True))
    return low <= min(numbers) and max(numbers) < high and longest <= LONGEST_IN_DAYS


def _from_midnight(path: Path, times: list[datetime]) -> tuple[list[float], float]:
    if len({time.tzinfo is None for time in times}) > 1:
        raise InputError(f"{path} has times with a zone and without. Keep to one kind.")
    midnight = min(times).replace(hour=0, minute=0, second=0, microsecond=0)
    seconds = [(time - midnight).total_seconds() for time in times]
    return seconds, DAY * max(1, math.ceil(max(seconds) / DAY))


def _time_of_day(path: Path, line: int, cell: str) -> float:
    if not (match := _TIME_OF_DAY.fullmatch(cell)):
        raise _unreadable(path, line, cell)
    hour, half = int(match[1]), (match[4] or "").lower()
    hours = hour % 12 + 12 * (half == "pm") if half else hour
    seconds = 3600 * hours + 60 * int(match[2] or 0) + int(match[3] or 0)
    if seconds > DAY or (half and hour > 12):
        raise _unreadable(path, line, cell)
    return seconds


def _datetimes(path: Path, given: list[tuple[int, str]]) -> list[datetime]:
    try:
        first, *others = dates.parse_column([cell for _, cell in given])
    except dates.DateError as error:
        raise _unreadable(path, *given[error.index]) from None
    for other in others:
        # Within a single day, the order makes no difference.
        if _from_midnight(path, other) != _from_midnight(path, first):
            line, cell = next(g for g, a, b in zip(given, first, other, strict=True) if a != b)
            raise InputError(
                f"{path}, line {line}: nothing says whether the day or the month comes first in "
                f"{cell!r}. Write the year first, as in 2026-03-31 22:30."
            )
    return first


def _unreadable(path: Path, line: int, cell: str) -> InputError:
    return InputError(
        f"{path}, line {line}: {cell!r} is no time. Write all times as seconds (81000), as "
        "times of day (22:30) or as dates (2026-03-31 22:30)."
    )
