"""When devices are available, as a CSV file: a header, then a row for each stretch of time."""

import math
import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from common.config.typed_files import CsvFile
from common.data import cells, dates
from common.errors import InputError

DAY = 86_400
LONGEST_IN_DAYS = 31
ROW_LIMIT, SECONDS_LIMIT = 2_000_000, 10**9
_OWNERS, _ENDS = ("user", "device"), ("start", "end")
_TIME_OF_DAY = re.compile(r"(\d{1,2})(?=:|\s*[ap]m)(?::([0-5]\d))?(?::([0-5]\d))?\s*([ap]m)?", re.I)

Stretch = tuple[float, float]


class Trace(NamedTuple):
    column: str
    """Whom the names stand for: "user" or "device"."""
    stretches: dict[str, list[Stretch]]
    """In seconds, by name. The empty name is for all who have no rows of their own."""
    period: float
    """After which it all repeats."""


def read_trace(path: Path, period: float | None) -> Trace:
    file = CsvFile.read(path, "a trace", "start", (*_OWNERS, *_ENDS), ROW_LIMIT)
    if "end" not in file.header or set(_OWNERS) <= set(file.header):
        raise InputError(f"{path} should have the columns start and end, and user or device.")
    if not file.rows:
        raise InputError(f"{path} has a header and no times.")
    line, last = file.rows[-1]
    if last.get("device", "").casefold() in cells.TOTALS:
        raise InputError(f"{path}, line {line} looks like a total. Delete or rename that row.")
    column = "user" if "user" in file.header else "device"
    seconds, own_period = _seconds(file)
    period, stretches = period or own_period, defaultdict(list)
    for (line, row), start, end in zip(file.rows, seconds[::2], seconds[1::2], strict=True):
        if not 0 <= start < end <= SECONDS_LIMIT:
            raise InputError(
                f"{path}, line {line}: from {row['start']} to {row['end']} is no stretch of time "
                f"between 0 and {SECONDS_LIMIT:,} s."
            )
        if start >= period or end - start > period:
            raise InputError(f"{path}, line {line} lies beyond fleet.trace_period = {period:g}.")
        stretches[row.get(column, "").removeprefix("'")].append((start, end))
    return Trace(column, stretches, period)


def _seconds(file: CsvFile) -> tuple[list[float], float]:
    """Each row's start and end in turn, and the period that their spelling implies."""
    given = [(line, row.get(column, "")) for line, row in file.rows for column in _ENDS]
    first = given[0][1]
    if _TIME_OF_DAY.fullmatch(first):
        seconds = [_time_of_day(file.path, *cell) for cell in given]
        # A stretch that ends before it starts runs past midnight.
        pairs = zip(seconds[::2], seconds[1::2], strict=True)
        return [t for a, b in pairs for t in (a % DAY, b + DAY * (b < a % DAY))], DAY
    if dates.DATE.fullmatch(first):
        return _from_midnight(file.path, _moments(file.path, given))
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
    """As seconds, they would make devices available only for moments, and only after hours."""
    low, high = dates.SPREADSHEET_DAYS
    longest = max(end - start for start, end in zip(numbers[::2], numbers[1::2], strict=True))
    return low <= min(numbers) and max(numbers) < high and longest <= LONGEST_IN_DAYS


def _from_midnight(path: Path, moments: list[datetime]) -> tuple[list[float], float]:
    if len({moment.tzinfo is None for moment in moments}) > 1:
        raise InputError(f"{path} has times with a zone and without. Keep to one kind.")
    midnight = min(moments).replace(hour=0, minute=0, second=0, microsecond=0)
    seconds = [(moment - midnight).total_seconds() for moment in moments]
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


def _moments(path: Path, given: list[tuple[int, str]]) -> list[datetime]:
    try:
        first, *others = dates.readings([cell for _, cell in given])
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
        f"{path}, line {line}: {cell!r} is no time. Write all of them as seconds (81000), as "
        "times of day (22:30) or as dates (2026-03-31 22:30)."
    )
