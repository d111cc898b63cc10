"""Turning columns into features: numbers as they are, booleans as 1 and 0, and words one-hot."""

import re
from typing import NamedTuple

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.schema import Column
from fedpace.common.data.spellings import in_order, normalize_spelling
from fedpace.common.seeding import stream
from fedpace.data_prep.labels import commonest_spellings
from fedpace.data_prep.source import Array, numbered
from fedpace.data_prep.sources.tables.columns import CellError, ParsedColumn

FEW_WORDS = 50
MOST_CATEGORIES = 1000
FEWEST_BESIDE_CODE, FAR = 4, 3
_NINES = re.compile(r"-?9{2,}")
BOOLEANS = {"true": 1.0, "false": 0.0}
_WITH_UNIT = re.compile(r"[-+]?[$€£¥]\s*[\d.,]+|[-+]?\d[\d., ]*\s*[%$€£¥]|#.*[!?]")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d)?.*")


class Feature(NamedTuple):
    """A column that is an input to the model."""

    column: Column
    values: Array
    """Each row's number or the index of its category, with NaN if it is missing."""
    missing_markers: tuple[str, ...]


def infer_feature(name: str, cells: ParsedColumn, is_category: bool) -> Feature:
    """Encode a column as numbers or as categories, or raise CellError if it is neither."""
    if is_category:
        if len(names := cells.named()[0]) > MOST_CATEGORIES:
            raise CellError(0, f"it has over {MOST_CATEGORIES:,} different values")
        return encode(Column(name=name, categories=tuple(in_order(names))), cells)
    if all(word.lower() in BOOLEANS for word in cells.words):
        return encode(Column(name=name), cells)
    numbers, words = np.sum(~np.isnan(cells.numbers)), np.sum(cells.word_of >= 0)
    for index, word in enumerate(cells.words):
        if numbers >= words or _WITH_UNIT.fullmatch(word.lower()):
            raise _not_a_number(cells, index)
        if _DATE.fullmatch(word):
            raise CellError(_first_row(cells, index), f"{word[:40]!r} is a date or a time")
    if len(cells.words) <= 3 * FEW_WORDS:
        counts = np.bincount(cells.word_of + 1, minlength=len(cells.words) + 1)[1:]
        cells = cells.renamed(commonest_spellings(cells.words, counts))
    if len(names := cells.named()[0]) > FEW_WORDS:
        cause = f"it has {len(names):,} different values, such as {cells.words[0][:40]!r}"
        raise CellError(_first_row(cells, 0), cause, may_be_codes=True)
    return encode(Column(name=name, categories=tuple(in_order(names))), cells)


def encode(column: Column, cells: ParsedColumn) -> Feature:
    """Encode a column's cells as the schema's `column` describes."""
    values = _category_indices(column, cells) if column.categories else as_numbers(cells)
    if column.gap_code is not None:
        values = np.where(values == column.gap_code, np.nan, values)
    return Feature(column, values.astype(np.float32), cells.missing_markers)


def text_feature(name: str, texts: Array) -> Feature:
    """Return a column of free text. Equal texts share a number, in no order that could pass for
    that of time."""
    codes = stream(0, "texts").permutation(len(texts))[numbered(texts)]
    return Feature(Column(name=name, is_text=True), codes.astype(np.float32), ())


def without_missing_code(feature: Feature) -> Feature:
    """Treat a number such as -999 as missing if it lies far from all the other values.

    As a value, it would dominate the column's variance.
    """
    column, values, spellings = feature
    if column.categories or column.is_text:
        return feature
    for code in map(float, (np.fmin.reduce(values), np.fmax.reduce(values))):
        if not _NINES.fullmatch(f"{code:.0f}" if code.is_integer() else ""):
            continue
        others = np.unique(values[(values != code) & ~np.isnan(values)])
        if len(others) < FEWEST_BESIDE_CODE or np.mean(values == code) >= 0.5:
            continue
        if code < 0 <= others[0] or np.abs(others - code).min() > FAR * np.ptp(others):
            note(
                f"In {column.name!r}, {code:.0f} lies far from the other values, and counts as a "
                "missing value. --scale none keeps it."
            )
            marked = column.model_copy(update={"gap_code": code})
            return Feature(marked, np.where(values == code, np.nan, values), spellings)
    return feature


def is_meant_as_numbers(cells: ParsedColumn) -> bool:
    """Return whether a column's words are mistakes among numbers, or numbers with a unit."""
    has_unit = any(_WITH_UNIT.fullmatch(word.lower()) for word in cells.words)
    return bool(has_unit or np.sum(~np.isnan(cells.numbers)) >= np.sum(cells.word_of >= 0))


def as_numbers(cells: ParsedColumn) -> Array:
    """Return a column of numbers or booleans as floats, with NaN for missing values."""
    for index, word in enumerate(cells.words):
        if word.lower() not in BOOLEANS:
            raise _not_a_number(cells, index)
    if (huge := np.abs(cells.numbers) > np.finfo(np.float32).max).any():
        raise CellError(int(huge.argmax()), f"{cells.numbers[huge][0]:g} is too large")
    if not cells.words:
        return cells.numbers
    booleans = np.array([*(BOOLEANS[word.lower()] for word in cells.words), np.nan])
    return np.where(cells.word_of >= 0, booleans[cells.word_of], cells.numbers)


def one_hot(columns: list[Column], values: Array) -> Array:
    """Expand an array of rows by columns into rows by features."""
    if not any(column.categories or column.is_text for column in columns):
        return values
    x, start = np.zeros((len(values), sum(len(c.features) for c in columns)), np.float32), 0
    for column, codes in zip(columns, values.T, strict=True):
        part, missing = x[:, start : start + len(column.features)], np.isnan(codes)
        if column.categories:
            part[np.flatnonzero(~missing), codes[~missing].astype(np.intp)] = 1
            part[missing] = np.nan
        else:
            part[:, 0] = codes
        start += len(column.features)
    return x


def _category_indices(column: Column, cells: ParsedColumn) -> Array:
    (names, rows), known = cells.named(), {name: i for i, name in enumerate(column.categories)}
    by_spelling: dict[str, float] = {}
    for name, position in known.items():
        by_spelling[normalize_spelling(name)] = (
            np.nan if normalize_spelling(name) in by_spelling else position
        )
    indices = np.array(
        [known.get(n, by_spelling.get(normalize_spelling(n), np.nan)) for n in names], float
    )
    if unknown := [names[index] for index in np.flatnonzero(np.isnan(indices))[:8]]:
        warn(
            f"The column {column.name!r} has values that the schema lacks, which count as missing: "
            f"{', '.join(repr(name[:40]) for name in unknown)}."
        )
    return np.asarray(np.r_[indices, np.nan][rows])


def _not_a_number(cells: ParsedColumn, index: int) -> CellError:
    cause = f"{cells.words[index][:40]!r} is not a number"
    is_alone = np.sum(cells.word_of >= 0) == 1
    return CellError(_first_row(cells, index), cause, may_be_codes=True, is_of_one_cell=is_alone)


def _first_row(cells: ParsedColumn, index: int) -> int:
    return int(np.argmax(cells.word_of == index))
