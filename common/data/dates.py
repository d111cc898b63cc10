"""Dates in a column, as people and spreadsheets write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import cache

SPREADSHEET_EPOCH = datetime(1899, 12, 30)
SPREADSHEET_DAYS = 25_569, 73_050
"""A spreadsheet's numbers for the days from 1970 to 2099."""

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
    """A cell that is no date, with its index."""

    def __init__(self, index: int) -> None:
        self.index = index


def is_date(cell: str) -> bool:
    """Whether it could be one, in either order of day and month."""
    try:
        return bool(DATE.fullmatch(cell) and readings([cell]))
    except DateError:
        return False


def readings(cells: Sequence[str]) -> list[list[datetime]]:
    """The moments that the cells stand for: one list, or two where nothing in them settles
    whether the day or the month comes first."""
    with suppress(ValueError):
        return [list(map(datetime.fromisoformat, cells))]
    found: list[list[datetime]] = []
    furthest = 0
    # Nobody writes the month first with dots.
    orders = [_DAY_FIRST] if "." in cells[0][:3] else [_DAY_FIRST, _MONTH_FIRST]
    for order in orders:
        day_of = cache(_parser([*order, *_YEAR_FIRST, *_NAMED]))
        moments: list[datetime] = []
        try:
            for cell in cells:
                moments.append(_moment(cell, day_of))
        except ValueError:
            furthest = max(furthest, len(moments))
        else:
            found += [moments] * (moments not in found)
    if not found:
        raise DateError(furthest)
    return found


def from_day_number(days: float) -> datetime:
    """To the second, since a spreadsheet saves only some digits of the fraction."""
    return SPREADSHEET_EPOCH + timedelta(seconds=round(days * 86_400))


def _moment(cell: str, day_of: Callable[[str], datetime]) -> datetime:
    if not (parts := DATE.fullmatch(cell)):
        raise ValueError(cell)
    return datetime.combine(day_of(parts["day"]), _time_of(parts["time"] or "0:00"))


@cache
def _time_of(text: str) -> time:
    with suppress(ValueError):
        return time.fromisoformat(text if text[1:2] != ":" else f"0{text}")
    return _first_fitting(re.sub(r"\s", "", text), _TIMES).time()


def _parser(formats: list[str]) -> Callable[[str], datetime]:
    return lambda text: _first_fitting(re.sub(r"[-/., ]+", " ", text), formats)


def _first_fitting(text: str, formats: list[str]) -> datetime:
    for form in formats:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    raise ValueError(text)
