"""Parsing a table's cells into numbers, words and missing values, whatever its format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpace.common.data.cells import read_number
from fedpace.common.data.spellings import number_name
from fedpace.data_prep.missing import MISSING_MARKERS, real_words
from fedpace.data_prep.source import Array


def is_number_type(dtype: Any) -> bool:
    """Return whether an Arrow type holds nothing but numbers and nulls."""
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null
    return any(check(dtype) for check in checks)


def is_text_type(dtype: Any) -> bool:
    """Return whether an Arrow type holds strings."""
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def type_error(dtype: Any) -> "CellError":
    """Return the error for a column whose Arrow type cannot be a feature."""
    return CellError(0, f"it holds {dtype}, which is neither numbers nor text")


class CellError(Exception):
    """A cell that cannot be used, with its row and the cause."""

    def __init__(
        self, row: int, cause: str, may_be_codes: bool = False, is_of_one_cell: bool = False
    ) -> None:
        self.row, self.cause = row, cause
        self.may_be_codes, self.is_of_one_cell = may_be_codes, is_of_one_cell


@dataclass(frozen=True)
class RawTable:
    """The named columns of one file, sheet or data frame, before any parsing."""

    name: str
    """The name that messages use."""
    columns: list[tuple[str, Any]]
    """Each column's name and Arrow array."""
    lines: Array | None = None
    """Each row's line number, in a text file or a workbook."""
    delimiter: str | None = None
    counts_from: int | None = None
    """The first column's number, if the columns have no names: 1 in a file, and 0 in pandas."""
    categorical: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.columns[0][1]) if self.columns else 0

    @property
    def size(self) -> int:
        """An estimate of the table's size in bytes, for the limits."""
        return max(4 * self.rows * len(self.columns), sum(a.nbytes for _, a in self.columns) // 3)

    def describe_row(self, row: int) -> str:
        """Describe where a row is, for a message."""
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"


@dataclass(frozen=True)
class TextColumn:
    """One column as text, dictionary-encoded."""

    distinct: Any
    """The distinct texts as an Arrow array, in which an empty cell is the empty text."""
    index_of: Array
    """Each row's index in `distinct`."""

    @classmethod
    def read(cls, arrays: Sequence[Any]) -> Self:
        """Read one column from its Arrow arrays in one or more tables."""
        try:
            texts = pa.concat_arrays([array.cast(pa.large_string()) for array in arrays])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise type_error(arrays[0].type) from None
        encoded = pc.fill_null(pc.utf8_trim_whitespace(texts), "").dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    @property
    def is_missing(self) -> Array:
        """A mask of the distinct texts that mark a missing value."""
        return _among(pc.utf8_lower(self.distinct), MISSING_MARKERS)

    def of_rows(self) -> Array:
        """Return each row's text, as Python strings that equal rows share."""
        return np.asarray(self.distinct.to_numpy(zero_copy_only=False)[self.index_of])

    def rows_with(self, text: str) -> Array:
        """Return a mask of the rows that have that text."""
        return np.asarray(_among(self.distinct, [text])[self.index_of])

    def first_row(self, index: int) -> int:
        """Return the first row that has the distinct text at `index`."""
        return int(np.argmax(self.index_of == index))


@dataclass(frozen=True)
class ParsedColumn:
    """One column parsed into numbers and words. A cell that is neither is missing."""

    numbers: Array
    """Each row's number, or NaN."""
    words: list[str]
    word_of: Array
    """Each row's index in `words`, or -1."""
    missing_markers: tuple[str, ...] = ()

    @classmethod
    def read(cls, array: Any, mark: str) -> Self:
        """Parse an Arrow array. Markers such as "NA" stay words until `resolve_missing`."""
        if (numbers := _plain_numbers(array, mark)) is not None:
            return cls(numbers, [], np.broadcast_to(np.int32(-1), len(array)))
        texts = TextColumn.read([array])
        values = _numbers_in(texts.distinct, mark)
        is_word = np.isnan(values)
        indices = np.where(is_word, is_word.cumsum() - 1, -1).astype(np.int32)
        words = texts.distinct.filter(is_word).to_pylist()
        return cls(values[texts.index_of], words, indices[texts.index_of])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the parts of a column from several tables."""
        if len(parts) == 1:
            return parts[0]
        words = {word: None for part in parts for word in part.words}
        indices = {word: index for index, word in enumerate(words)}
        moved = [np.array([*map(indices.get, p.words), -1], np.int32)[p.word_of] for p in parts]
        return cls(np.concatenate([p.numbers for p in parts]), list(words), np.concatenate(moved))

    def resolve_missing(self, known_words: Collection[str] = (), is_label: bool = False) -> Self:
        """Return the column with markers such as "NA" turned into missing values."""
        real = {*real_words(self.words, is_label), *known_words}
        spellings = tuple(word for word in self.words if word and word not in real)
        return replace(
            self.renamed([w if w in real else None for w in self.words]), missing_markers=spellings
        )

    def with_word(self, word: str, rows: Array) -> Self:
        """Return the column with `word` instead of the numbers in those rows."""
        if not rows.any():
            return self
        word_of = np.where(rows, len(self.words), self.word_of).astype(np.int32)
        return type(self)(np.where(rows, np.nan, self.numbers), [*self.words, word], word_of)

    def renamed(self, names: Sequence[str | None]) -> Self:
        """Return the column with a new spelling for each word, where None makes it missing."""
        if list(names) == self.words:
            return self
        words = list(dict.fromkeys(name for name in names if name is not None))
        indices = {word: index for index, word in enumerate(words)}
        moved = np.array([*(-1 if name is None else indices[name] for name in names), -1], np.int32)
        return replace(self, words=words, word_of=moved[self.word_of])

    @property
    def missing(self) -> Array:
        """A mask of the rows whose value is missing."""
        return np.asarray(np.isnan(self.numbers) & (self.word_of < 0))

    def named(self) -> tuple[list[str], Array]:
        """Return the distinct cells as text, and each row's index among them, or -1 if missing."""
        known, indices = ~np.isnan(self.numbers), self.word_of.copy()
        values, rows = np.unique(self.numbers[known], return_inverse=True)
        indices[known] = len(self.words) + rows
        return [*self.words, *map(number_name, values.tolist())], indices


def _among(texts: Any, wanted: Collection[str]) -> Array:
    found = pc.is_in(texts, pa.array(list(wanted), texts.type))
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _numbers_in(texts: Any, mark: str) -> Array:
    """Parse each text as a number, or NaN. Arrow reads the plain ones, and Python the rest."""

    def matching(pattern: str) -> Array:
        return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))

    values, is_plain = np.full(len(texts), np.nan), matching(rf"^-?[0-9]{{1,30}}([{mark}][0-9]+)?$")
    values[is_plain] = pc.replace_substring(texts.filter(is_plain), ",", ".").cast(pa.float64())
    is_unusual = ~is_plain & ~matching(r"[A-DF-Za-df-z]")
    values[is_unusual] = [read_number(text, mark) for text in texts.filter(is_unusual).to_pylist()]
    return values


def _plain_numbers(array: Any, mark: str) -> Array | None:
    """Quickly convert a column that holds only numbers, and return None for any other."""
    if not (is_number_type(array.type) or (is_text_type(array.type) and mark == ".")):
        return None
    try:
        # The first rows nearly always show a column of words, and failing on all of it is slow.
        array[:100].cast(pa.float64(), safe=False)
        numbers: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers
