"""A table's cells as numbers, words and gaps, whatever file or frame they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.cells import read_number
from data_prep.labels import number_name
from data_prep.source import Array

GAPS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})


@dataclass(frozen=True)
class RawTable:
    name: str
    """For messages."""
    columns: list[tuple[str, Any]]
    """Each name with its Arrow array."""
    lines: Array | None = None
    """Of each row, in a text file."""
    delimiter: str | None = None
    counts_from: int | None = None
    """If its columns have only numbers: 1 in a file with no header, and 0 as pandas has them."""
    categorical: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        return len(self.columns[0][1]) if self.columns else 0

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"


@dataclass(frozen=True)
class Cells:
    """One column. A cell that is neither a number nor a word is a gap."""

    numbers: Array
    """NaN where there is none."""
    words: list[str]
    word_of: Array
    """For each row an index into `words`, or -1."""

    @classmethod
    def read(cls, array: Any, mark: str, known_words: Collection[str] = ()) -> Self:
        if (numbers := _plain_numbers(array, mark)) is not None:
            return cls(numbers, [], np.broadcast_to(np.int32(-1), len(array)))
        texts, rows = distinct_texts(array)
        values = np.array([read_number(text, mark) for text in texts], np.float64)
        is_word = np.isnan(values) & [t.lower() not in GAPS or t in known_words for t in texts]
        # Among numbers a dash is a gap. Beside + it is a word.
        if [texts[i] for i in np.flatnonzero(is_word)] == ["-"] and "-" not in known_words:
            is_word[:] = False
        places = np.where(is_word, is_word.cumsum() - 1, -1).astype(np.int32)
        return cls(values[rows], [texts[i] for i in np.flatnonzero(is_word)], places[rows])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        words = {word: None for part in parts for word in part.words}
        place = {word: index for index, word in enumerate(words)}
        moved = [np.array([*map(place.get, p.words), -1], np.int32)[p.word_of] for p in parts]
        return cls(np.concatenate([p.numbers for p in parts]), list(words), np.concatenate(moved))

    @property
    def gaps(self) -> Array:
        return np.asarray(np.isnan(self.numbers) & (self.word_of < 0))

    def named(self) -> tuple[list[str], Array]:
        """The different cells as text, and each row's place among them, or -1 for a gap."""
        known, places = ~np.isnan(self.numbers), self.word_of.copy()
        values, rows = np.unique(self.numbers[known], return_inverse=True)
        places[known] = len(self.words) + rows
        return [*self.words, *map(number_name, values.tolist())], places


def distinct_texts(array: Any) -> tuple[list[str], Array]:
    """The different cells as they are written, and each row's place among them."""
    encoded = pc.fill_null(array.cast(pa.large_string()), "").dictionary_encode()
    return [text.strip() for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def _plain_numbers(array: Any, mark: str) -> Array | None:
    """The quick way, for a column that holds nothing else."""
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    if not (any(is_kind(array.type) for is_kind in kinds) or (is_text and mark == ".")):
        return None
    try:
        numbers: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers
