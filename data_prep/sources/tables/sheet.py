"""Which of a table's columns is the label, which the user, and which are features."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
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
        self._shift, like = 0, options.like_schema
        if self.table.counts_from is not None and (like is None or like.has_numbered_columns):
            self._number_columns(options)
        inherited = like is not None and "label_column" not in options.given
        self.label = self._find(options.label_name) if inherited else self.find(options.label_name)
        self.user = self.find(options.user_column)
        if self.label is None and options.labelled:
            advice = " Name the column to predict with --label-column."
            if part.in_test:
                advice = " If it is there to be predicted, prepare the training file alone."
            raise self.no_column(options.label_name, advice)
        if self.user is None and "user_column" in options.given:
            raise self.no_column(options.user_column)
        if self.user is not None and self.user == self.label:
            raise InputError(f"{self.name}: the label and the user cannot be the same column.")
        self.label_name = None if self.label is None else self._names[self.label]
        other = {self.label, self.user, *map(self.find, self.listed(options.skip_columns))}
        places = [place for place in range(len(self._names)) if place not in other]
        if like and like.columns:
            places = self._like(like.columns, places)
        if not places:
            raise InputError(f"{self.name} has no columns left to be features.")
        self.features: dict[str, int] = {}
        for place in places:
            # Equal names are told apart by their order.
            key = self._names[place].lower()
            self.features[f"{key} ({place + 1})" if key in self.features else key] = place
        self.categories = set(map(self.find, self.listed(options.category_columns)))
        self.categories |= {p for p in places if self.table.columns[p][0] in self.table.categorical}
        self._mark = options.decimal or self._decimal_mark()

    def title(self, place: int) -> str:
        return self._names[place]

    def cells(self, place: int, known_words: Collection[str] = ()) -> Cells:
        array = self.table.columns[place][1]
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if not (
                pa.types.is_temporal(array.type) or isinstance(array.type, pa.BaseExtensionType)
            ):
                return Cells.read(array, self._mark, known_words)
        raise CellError(0, f"it holds {array.type}, and neither numbers nor words")

    def listed(self, names: Iterable[str]) -> list[str]:
        """A flag may name several columns, with commas."""
        return [
            n for name in names for n in (name.split(",") if self.find(name) is None else [name])
        ]

    def find(self, name: str) -> int | None:
        """A column that a flag names, as whoever gave the flag sees the table."""
        return self._find(
            str(int(name) + self._shift) if self._shift and name.isdecimal() else name
        )

    def _number_columns(self, options: PrepareOptions) -> None:
        """From 1, so that a schema means the same for a file and for a frame of it."""
        self._shift = 1 - (self.table.counts_from or 0)
        self._names = [str(int(name) + self._shift) for name in self._names]
        if (like := options.like_schema) and not options.labelled:
            wanted = [column.name for column in like.columns]
            in_order = self._names == [str(place + 1) for place in range(len(wanted))]
            self._names = wanted if in_order else self._names

    def _find(self, name: str) -> int | None:
        """By its name, in any case, or else by its place from 1."""
        name = name.strip()
        found = [i for i, title in enumerate(self._names) if title.lower() == name.lower()]
        if len(found) > 1:
            raise InputError(f"{self.name} has {len(found)} columns named {name!r}.")
        is_place = name.isdecimal() and 0 < int(name[:9]) <= len(self._names)
        by_place = is_place and not all(title.isdecimal() for title in self._names)
        return found[0] if found else int(name) - 1 if by_place else None

    def no_column(self, name: str, advice: str = "") -> InputError:
        titles = shown([title for title, _ in self.table.columns])
        return InputError(f"{self.name} has no column {name!r} among {titles}.{advice}")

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
            used = f" The features are the columns {shown([c.name for c in columns])}, from 1."
            text = f"{self.name}: the schema has no columns {unused}, so they are not used."
            warn(text if self.table.counts_from is None else text + used)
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
