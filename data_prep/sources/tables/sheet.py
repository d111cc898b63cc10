"""Which of a table's columns is the label, which the user, and which are features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.console import warn
from common.data.cells import DoubtfulMarkError, decimal_mark
from common.data.schema import Column
from common.errors import InputError
from data_prep.options import PrepareOptions
from data_prep.sources.tables.columns import Cells, RawTable
from data_prep.sources.tables.features import CellError

SHOWN = 12


class Part(NamedTuple):
    table: RawTable
    user: str | None = None
    """For its rows, unless it has a column of users."""
    in_test: bool = False


class Sheet:
    """A table, with its columns sorted into label, user and features."""

    def __init__(self, part: Part, options: PrepareOptions) -> None:
        self.table, self.name, self.owner = part.table, part.table.name, part.user
        self._names = [name for name, _ in self.table.columns]
        self.label, self.user = self.find(options.label_name), self.find(options.user_column)
        if self.label is None and options.labelled:
            advice = " Name the column to predict with --label-column."
            raise self.no_column(options.label_name, advice)
        if self.user is None and "user_column" in options.given:
            raise self.no_column(options.user_column)
        if self.user is not None and self.user == self.label:
            raise InputError(f"{self.name}: the label and the user cannot be the same column.")
        self.label_name = None if self.label is None else self._names[self.label]
        other = {self.label, self.user, *map(self.find, options.skip_columns)}
        places = [place for place in range(len(self._names)) if place not in other]
        if (like := options.like_schema) and like.columns:
            places = self._like(like.columns, places)
        if not places:
            raise InputError(f"{self.name} has no columns left to be features.")
        self.features: dict[str, int] = {}
        for place in places:
            # Equal names are told apart by their order.
            key = self._names[place].lower()
            self.features[f"{key} ({place + 1})" if key in self.features else key] = place
        self.categories = set(map(self.find, options.category_columns))
        self._mark = options.decimal or self._decimal_mark()

    def title(self, place: int) -> str:
        return self._names[place]

    def cells(self, place: int) -> Cells:
        try:
            return Cells.read(self.table.columns[place][1], self._mark)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise CellError(0, f"it holds {self.table.columns[place][1].type}") from None

    def find(self, name: str) -> int | None:
        """By its name, in any case, or else by its place from 1."""
        name = name.strip()
        found = [i for i, title in enumerate(self._names) if title.lower() == name.lower()]
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named {name!r}.")
        is_place = name.isdecimal() and 0 < int(name[:9]) <= len(self._names)
        by_place = is_place and not all(title.isdecimal() for title in self._names)
        return found[0] if found else int(name) - 1 if by_place else None

    def no_column(self, name: str, advice: str = "") -> InputError:
        return InputError(f"{self.name} has no column {name!r} among {shown(self._names)}.{advice}")

    def _like(self, columns: tuple[Column, ...], free: list[int]) -> list[int]:
        places, lacking = [], []
        for column in columns:
            same = (p for p in free if self._names[p].lower() == column.name.lower())
            if (place := next(same, None)) is None:
                lacking.append(column.name)
            else:
                places.append(free.pop(free.index(place)))
        if lacking:
            raise InputError(
                f"{self.name} lacks columns that the schema has: {shown(lacking)}. "
                "An empty column will do for what was not measured."
            )
        if free:
            unused = shown([self._names[place] for place in free])
            warn(f"{self.name}: the schema has no columns {unused}, so they are not used.")
        return places

    def _decimal_mark(self) -> str:
        if not (delimiter := self.table.delimiter):
            return "."
        places = [*self.features.values(), *([] if self.label is None else [self.label])]
        try:
            return decimal_mark(self._marked_cells(places), delimiter)
        except DoubtfulMarkError as doubt:
            raise InputError(
                f"{self.name}, {doubt}. Give the decimal mark with --decimal . or --decimal ,"
            ) from doubt

    def _marked_cells(self, places: list[int]) -> Iterator[tuple[int, str]]:
        assert self.table.lines is not None
        for array in (self.table.columns[place][1] for place in places):
            marked = pc.match_substring_regex(array, r"^\D?[^A-DF-Za-df-z]*[.,]")
            for row in np.flatnonzero(marked.to_numpy(zero_copy_only=False)):
                yield int(self.table.lines[row]), array[row].as_py()


def shown(names: list[str]) -> str:
    return (
        f"[{', '.join(repr(name[:30]) for name in names[:SHOWN])}{', ...' * (len(names) > SHOWN)}]"
    )
