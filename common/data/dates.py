"""Parsing a column of dates as people and spreadsheets write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import cache

SPREADSHEET_EPOCH = datetime(1899, 12, 30)
SPREADSHEET_DAYS = 25_569, 73_050
"""The range of a spreadsheet's day numbers for the years 1970 to 2099."""

DATE = re.compile(
    r"(?P<day>\d{1,4}([-/.])\d{1,2}\2\d{1,4}|(?:19|20)\d\d-[01]\d"
    r"|(?:\d{1,2}[- ])?[a-z]{3,9}[- ](?:\d{1,2},? )?(?:\d\d){1,2})(?:,?[ T]+(?P<time>\d.*))?",
    re.IGNORECASE,
)
_YEAR_FIRST = ["%Y %m %d", "%Y %m"]
_NAMED = [
    form.format(month, year)
    for form in ("%d {} {}", "{} %d {}", "{} {}")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
_DAY_FIRST, _MONTH_FIRST = ["%d %m %Y", "%d %m %y"], ["%m %d %Y", "%m %d %y"]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p", "%I%p"]


class DateError(ValueError):
    """The cell at `index` is not a date."""

    def __init__(self, index: int) -> None:
        self.index = index


def is_date(cell: str) -> bool:
    """Return whether the cell is a date, in either order of day and month."""
    try:
        return bool(DATE.fullmatch(cell) and parse_column([cell]))
    except DateError:
        return False


def parse_column(cells: Sequence[str]) -> list[list[datetime]]:
    """Parse a column of dates in every way that fits all its cells.

    The result has one list of times, or two if no cell shows whether the day or the month comes
    first.
    """
    with suppress(ValueError):
        return [list(map(datetime.fromisoformat, cells))]
    found: list[list[datetime]] = []
    furthest = 0
    # Nobody writes the month first with dots.
    orders = [_DAY_FIRST] if "." in cells[0][:3] else [_DAY_FIRST, _MONTH_FIRST]
    for order in orders:
        day_of = cache(_parser([*order, *_YEAR_FIRST, *_NAMED]))
        times: list[datetime] = []
        try:
            for cell in cells:
                times.append(_parse_cell(cell, day_of))
        except ValueError:
            furthest = max(furthest, len(times))
        else:
            found += [times] * (times not in found)
    if not found:
        raise DateError(furthest)
    return found


def from_day_number(days: float) -> datetime:
    """Convert a spreadsheet's day number to a time, rounded to the second as its digits are few."""
    return SPREADSHEET_EPOCH + timedelta(seconds=round(days * 86_400))


def _parse_cell(cell: str, day_of: Callable[[str], datetime]) -> datetime:
    if not (parts := DATE.fullmatch(cell)):
        raise ValueError(cell)
    return datetime.combine(day_of(parts["day"]), _time_of(parts["time"] or "0:00"))


@cache
def _time_of(text: str) -> time:
    with suppress(ValueError):
        return time.fromisoformat(text if text[1:2] != ":" else f"0{text}")
    return _parse_with_any(re.sub(r"\s", "", text), _TIMES).time()


def _parser(formats: list[str]) -> Callable[[str], datetime]:
    return lambda text: _parse_with_any(re.sub(r"[-/., ]+", " ", text), formats)


def _parse_with_any(text: str, formats: list[str]) -> datetime:
    for form in formats:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    raise ValueError(text)
