"""Rows of named values, for a CSV file, a terminal or a notebook."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedpace.common.console import inert
from fedpace.common.errors import InputError, suggest
from fedpace.server.storage.tables import as_cell

ROWS_SHOWN = 30


class Table:
    """A table of named columns, in which `table["arm"]` is a column and `table[0]` a row."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], columns: Iterable[str] = ()) -> None:
        given = list(rows)
        self.columns = list(dict.fromkeys([*columns, *(name for row in given for name in row)]))
        """The names of the columns."""
        self.rows = [{name: row.get(name) for name in self.columns} for row in given]
        """The rows, each a dictionary from column name to value."""

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, int):
            return self.rows[key]
        return [row[key] for row in self.select(key)]

    def select(self, *columns: str) -> Self:
        """Return a table with only these columns."""
        for name in columns:
            if name not in self.columns:
                raise KeyError(f"There is no column {name}. {suggest(name, self.columns)}")
        return type(self)([{name: row[name] for name in columns} for row in self], columns)

    def where(self, **values: Any) -> Self:
        """Return a table of the rows that have these values."""
        matching = zip(self, self.select(*values), strict=True)
        return type(self)([row for row, cells in matching if cells == values], self.columns)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the table to a CSV file."""
        Path(path).write_bytes(self.encode())

    def to_pandas(self) -> Any:
        """Return the table as a pandas DataFrame, with empty cells as missing values."""
        try:
            import pandas
        except ImportError as error:
            raise InputError("to_pandas needs pandas. Run `pip install pandas`.") from error
        return pandas.DataFrame(self.rows, columns=self.columns)

    def encode(self) -> bytes:
        """Return the bytes of the CSV file."""
        text = io.StringIO()
        lines = [self.columns, *(row.values() for row in self)]
        csv.writer(text).writerows(map(_cell, line) for line in lines)
        return text.getvalue().encode()

    def __repr__(self) -> str:
        lines = [list(map(inert, line)) for line in self._shown()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, *self._footer()])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line)
            for tag, line in zip(["th", *["td"] * ROWS_SHOWN], self._shown(), strict=False)
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        # The classes keep MathJax from reading a name's dollar signs.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>{"".join(self._footer())}'
        )

    def _shown(self) -> list[list[str]]:
        return [
            self.columns,
            *(list(map(_abbreviate, row.values())) for row in self.rows[:ROWS_SHOWN]),
        ]

    def _footer(self) -> list[str]:
        return [f"and {len(self) - ROWS_SHOWN:,} more rows"] if len(self) > ROWS_SHOWN else []


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else as_cell(value)


def _abbreviate(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
