"""One table: which column is the label, which the user, and how it writes its numbers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from fedpace.common.data.cells import DoubtfulMarkError, decimal_mark
from fedpace.common.errors import InputError
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources.tables.columns import RawTable
from fedpace.data_prep.splits import Side

SHOWN = 12


class Part(NamedTuple):
    table: RawTable
    user: str | None = None
    """For its rows, unless it has a column of users."""
    side: Side = Side.TRAIN
    file: str | None = None
    """Its name, if it is one of several."""


class Sheet:
    """A table whose columns can be found by the names that flags give them."""

    def __init__(self, part: Part, options: PrepareOptions) -> None:
        self.part, self.table, self.name = part, part.table, part.table.name
        self._names, self._options = [name for name, _ in self.table.columns], options
        self._shift, like = 0, options.like_schema
        if self.table.counts_from is not None and (like is None or like.has_numbered_columns):
            self._number_columns(options)
        inherited = like is not None and "label_column" not in options.given
        self.label = self._find(options.label_name) if inherited else self.find(options.label_name)
        self.user = self.find(options.user_column)
        others = [p for p in range(len(self._names)) if p not in (self.label, self.user)]
        self.columns = dict(zip(keys_of(self._names[p] for p in others), others, strict=True))
        """The places of the other columns, by keys that match them with other tables'."""

    def check(self, may_lack_label: bool) -> None:
        """If another table has labels, a test set may have none: they are withheld."""
        options, is_withheld = self._options, may_lack_label and self.part.side != Side.TRAIN
        if self.label is None and options.labelled and not is_withheld:
            raise self.no_column(
                options.label_name, " Name the column to predict with --label-column."
            )
        if self.user is None and "user_column" in options.given:
            raise self.no_column(options.user_column)
        if self.user is not None and self.user == self.label:
            raise InputError(f"{self.name}: the label and the user cannot be the same column.")

    def title(self, place: int) -> str:
        return self._names[place]

    def array(self, place: int) -> Any:
        return self.table.columns[place][1]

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

    def no_column(self, name: str, advice: str = "") -> InputError:
        titles = shown([title for title, _ in self.table.columns])
        return InputError(f"{self.name} has no column {name!r} among {titles}.{advice}")

    @cached_property
    def decimal_mark(self) -> str:
        options = self._options
        if options.decimal or not self.table.delimiter:
            return options.decimal or "."
        unread = {
            self.user,
            *map(self.find, self.listed(options.skip_columns + options.id_columns)),
        }
        places = [place for place in range(len(self._names)) if place not in unread]
        try:
            return decimal_mark(self._marked_cells(places), self.table.delimiter)
        except DoubtfulMarkError as doubt:
            raise InputError(
                f"{self.name}, {doubt}. Give the decimal mark with --decimal . or --decimal ,"
            ) from doubt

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

    def _marked_cells(self, places: list[int]) -> Iterator[tuple[int, str]]:
        assert self.table.lines is not None
        for array in map(self.array, places):
            marked = pc.match_substring_regex(array, r"^\D?[^A-DF-Za-df-z]*[.,]")
            marked = pc.and_not(marked, pc.match_substring_regex(array, r":|^\d+\.\d\d?\."))
            for row in np.flatnonzero(marked.to_numpy(zero_copy_only=False)):
                yield int(self.table.lines[row]), array[row].as_py()


def keys_of(names: Iterable[str]) -> Iterator[str]:
    """In lower case. Equal names are told apart by their order."""
    seen = Counter[str]()
    for name in map(str.lower, names):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


def shown(names: list[str]) -> str:
    return (
        f"[{', '.join(repr(name[:30]) for name in names[:SHOWN])}{', ...' * (len(names) > SHOWN)}]"
    )
