"""users.csv. It can have a million rows, so they are plain tuples that come and go as a stream."""

import csv
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fedpace.common.errors import InputError
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import SCORE_PREFIXES, UNTRAINED, as_cell, with_personal_columns

FILE_NAME = "users.csv"
ROWS_AT_ONCE = 2**9
_NEEDED = "user", "node", "train_samples", "test_samples"
_COUNTS, _FLAGS = TypeAdapter(list[int]), TypeAdapter(list[bool | None])
_SCORES = TypeAdapter(list[float | None])
_UNSCORED: Mapping[str, float] = {}


class UserRow(NamedTuple):
    """A user, in users.csv."""

    user: str
    node: str
    train_samples: int
    test_samples: int
    device: str
    slow: bool | None
    scores: Mapping[str, float]
    """The user's scores by column, which are none if it was not scored."""

    def cells(self) -> dict[str, Any]:
        """Return the row by column."""
        counts = dict(zip(_NEEDED, self, strict=False))
        known = {"test_accuracy": None, "device": self.device, "slow": self.slow, UNTRAINED: None}
        return counts | known | dict(self.scores)


class UserColumns(NamedTuple):
    """The table by column, so that writing builds no object for a row. It can be written once."""

    users: list[str]
    nodes: Iterable[str]
    train_samples: Iterable[int]
    test_samples: Iterable[int]
    devices: Iterable[str]
    slow: Iterable[bool | None]
    scores: Mapping[str, Mapping[str, float]]
    """The scores of the users who have any."""


def write(record: RunRecord, table: UserColumns, path: Path) -> None:
    """Write the table to that path."""
    names = with_personal_columns(list(dict.fromkeys(["test_accuracy", record.score.test])), record)
    first, *rest = (
        map(
            {user: row_scores.get(name) for user, row_scores in table.scores.items()}.get,
            table.users,
        )
        for name in names
    )
    nodes, devices = (map(cache(as_cell), texts) for texts in (table.nodes, table.devices))
    needed = map(as_cell, table.users), nodes, table.train_samples, table.test_samples
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*_NEEDED, names[0], "device", "slow", *names[1:]])
        writer.writerows(zip(*needed, first, devices, table.slow, *rest, strict=False))


def read(folder: Path) -> Iterator[UserRow]:
    """Yield a run's users."""
    path = folder / FILE_NAME
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            lines = filter(any, csv.reader(file))
            header, number = next(lines, list(_NEEDED)), 2
            while block := list(islice(lines, ROWS_AT_ONCE)):
                yield from _rows(f"{path} is damaged at row", number, header, block)
                number += len(block)
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def _rows(damage: str, first: int, header: list[str], block: list[list[str]]) -> Iterator[UserRow]:
    if (lengths := list(map(len, block))) and min(lengths) < len(header):
        raise InputError(f"{damage} {first + lengths.index(min(lengths))}, which is cut short.")
    columns = dict(zip(header, zip(*block, strict=False), strict=False))
    for name in (name for name in _NEEDED if name not in columns):
        raise InputError(f"{damage} 1, which has no column {name}.")

    def texts(name: str) -> Iterator[str]:
        return map(str.removeprefix, columns.get(name) or repeat(""), repeat("'"))

    def values(name: str, kind: TypeAdapter[list[Any]]) -> list[Any]:
        try:
            return kind.validate_python([c or None for c in columns.get(name, [""] * len(block))])
        except ValidationError as errors:
            error = errors.errors()[0]
            row = first + int(error["loc"][0])
            raise InputError(f"{damage} {row}, column {name}: {error['msg']}.") from errors

    scores = [_UNSCORED] * len(block)
    for name in (name for name in header if name.startswith(SCORE_PREFIXES)):
        if name != "test_samples" and any(columns[name]):
            found = enumerate(values(name, _SCORES))
            for row, value in ((row, value) for row, value in found if value is not None):
                scores[row] = {**scores[row], name: int(value) if name == UNTRAINED else value}
    nodes, devices = (map(sys.intern, texts(name)) for name in ("node", "device"))
    train, test = (values(name, _COUNTS) for name in ("train_samples", "test_samples"))
    return map(UserRow, texts("user"), nodes, train, test, devices, values("slow", _FLAGS), scores)
