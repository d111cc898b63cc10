"""A table's cells as numbers, words and gaps, whatever file or frame they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpace.common.data.cells import read_number
from fedpace.data_prep.labels import number_name
from fedpace.data_prep.source import Array

GAPS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})
INFINITE = frozenset(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "∞"))
_NOT_CODES = {"TRUE", "FALSE", "YES", "NO"}


class CellError(Exception):
    def __init__(
        self, row: int, cause: str, may_be_codes: bool = False, is_of_one_cell: bool = False
    ) -> None:
        self.row, self.cause = row, cause
        self.may_be_codes, self.is_of_one_cell = may_be_codes, is_of_one_cell


@dataclass(frozen=True)
class RawTable:
    name: str
    """For messages."""
    columns: list[tuple[str, Any]]
    """Each name with its Arrow array."""
    lines: Array | None = None
    """Of each row, in a text file or a workbook."""
    delimiter: str | None = None
    counts_from: int | None = None
    """If its columns have only numbers: 1 in a file with no header, and 0 as pandas has them."""
    categorical: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        return len(self.columns[0][1]) if self.columns else 0

    @property
    def size(self) -> int:
        return max(4 * self.rows * len(self.columns), sum(a.nbytes for _, a in self.columns) // 3)

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"


@dataclass(frozen=True)
class Texts:
    """One column as it is written."""

    distinct: Any
    """An Arrow array, in which an empty cell is the empty text."""
    index_of: Array
    """For each row, its place there."""

    @classmethod
    def read(cls, arrays: Sequence[Any]) -> Self:
        """Of one column in several tables."""
        try:
            texts = pa.concat_arrays([array.cast(pa.large_string()) for array in arrays])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise CellError(
                0, f"it holds {arrays[0].type}, and neither numbers nor words"
            ) from None
        encoded = pc.fill_null(pc.utf8_trim_whitespace(texts), "").dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    @property
    def are_gaps(self) -> Array:
        """For each of the distinct texts."""
        return _among(pc.utf8_lower(self.distinct), GAPS)

    def of_rows(self) -> Array:
        """Python's strings, of which equal rows share one."""
        return np.asarray(self.distinct.to_numpy(zero_copy_only=False)[self.index_of])

    def rows_with(self, text: str) -> Array:
        return np.asarray(_among(self.distinct, [text])[self.index_of])

    def first_row(self, index: int) -> int:
        return int(np.argmax(self.index_of == index))


@dataclass(frozen=True)
class Cells:
    """One column. A cell that is neither a number nor a word is a gap."""

    numbers: Array
    """NaN where there is none."""
    words: list[str]
    word_of: Array
    """For each row an index into `words`, or -1."""
    gap_spellings: tuple[str, ...] = ()

    @classmethod
    def read(cls, array: Any, mark: str) -> Self:
        """The words that stand for gaps are still words. `settled` sorts them out."""
        if (numbers := _plain_numbers(array, mark)) is not None:
            return cls(numbers, [], np.broadcast_to(np.int32(-1), len(array)))
        texts = Texts.read([array])
        values = _numbers_in(texts.distinct, mark)
        is_word = np.isnan(values)
        places = np.where(is_word, is_word.cumsum() - 1, -1).astype(np.int32)
        words = texts.distinct.filter(is_word).to_pylist()
        return cls(values[texts.index_of], words, places[texts.index_of])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        words = {word: None for part in parts for word in part.words}
        place = {word: index for index, word in enumerate(words)}
        moved = [np.array([*map(place.get, p.words), -1], np.int32)[p.word_of] for p in parts]
        return cls(np.concatenate([p.numbers for p in parts]), list(words), np.concatenate(moved))

    def settled(self, known_words: Collection[str] = (), is_label: bool = False) -> Self:
        """With gaps in place of the words that stand for them."""
        others = [w for w in self.words if w.lower() not in GAPS and w.lower() not in INFINITE]
        # Among numbers a dash is a gap. Beside + it is a word.
        others = [] if others == ["-"] else others
        codes = [w for w in self.words if w.lower() == "na" and _is_like(w, others, is_label)]
        real = {*others, *codes, *known_words}
        spellings = tuple(word for word in self.words if word and word not in real)
        return replace(
            self.renamed([w if w in real else None for w in self.words]), gap_spellings=spellings
        )

    def with_word(self, word: str, rows: Array) -> Self:
        """In place of those rows' numbers."""
        if not rows.any():
            return self
        word_of = np.where(rows, len(self.words), self.word_of).astype(np.int32)
        return type(self)(np.where(rows, np.nan, self.numbers), [*self.words, word], word_of)

    def renamed(self, names: Sequence[str | None]) -> Self:
        """Takes each word's new spelling, or None to make it a gap."""
        if list(names) == self.words:
            return self
        words = list(dict.fromkeys(name for name in names if name is not None))
        place = {word: index for index, word in enumerate(words)}
        moved = np.array([*(-1 if name is None else place[name] for name in names), -1], np.int32)
        return replace(self, words=words, word_of=moved[self.word_of])

    @property
    def gaps(self) -> Array:
        return np.asarray(np.isnan(self.numbers) & (self.word_of < 0))

    def named(self) -> tuple[list[str], Array]:
        """The different cells as text, and each row's place among them, or -1 for a gap."""
        known, places = ~np.isnan(self.numbers), self.word_of.copy()
        values, rows = np.unique(self.numbers[known], return_inverse=True)
        places[known] = len(self.words) + rows
        return [*self.words, *map(number_name, values.tolist())], places


def _is_like(spelling: str, others: list[str], strictly: bool) -> bool:
    """Whether NA is one more code among these, as North America, Namibia and sodium are."""
    if not others or _NOT_CODES.intersection(word.upper() for word in others if word != "NO"):
        return False
    case = str.isupper if spelling.isupper() else str.islower if spelling.islower() else str.istitle
    alike = [word for word in others if word.isalpha() and case(word)]
    if 2 * sum(len(word) == 2 for word in alike) >= len(others):
        return True
    is_loose = spelling.isupper() and not strictly
    return is_loose and len(alike) == len(others) and min(map(len, others)) > 1


def _among(texts: Any, wanted: Collection[str]) -> Array:
    found = pc.is_in(texts, pa.array(list(wanted), texts.type))
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _numbers_in(texts: Any, mark: str) -> Array:
    """NaN for each text that is none. Arrow reads the plain ones, and Python only the odd."""

    def matching(pattern: str) -> Array:
        return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))

    values, is_plain = np.full(len(texts), np.nan), matching(rf"^-?[0-9]{{1,30}}([{mark}][0-9]+)?$")
    values[is_plain] = pc.replace_substring(texts.filter(is_plain), ",", ".").cast(pa.float64())
    is_odd = ~is_plain & ~matching(r"[A-DF-Za-df-z]")
    values[is_odd] = [read_number(text, mark) for text in texts.filter(is_odd).to_pylist()]
    return values


def _plain_numbers(array: Any, mark: str) -> Array | None:
    """The quick way, for a column that holds nothing else."""
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    if not (any(is_kind(array.type) for is_kind in kinds) or (is_text and mark == ".")):
        return None
    try:
        # The first rows nearly always show a column of words, and failing on all of it is slow.
        array[:100].cast(pa.float64(), safe=False)
        numbers: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers
