"""From a column's cells to features: numbers as they are, truth as 1 and 0, and words one-hot."""

import re
from typing import NamedTuple

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.schema import Column
from fedpace.data_prep.labels import commonest_spellings, in_order, plain_spelling
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables.columns import CellError, Cells

FEW_WORDS = 50
MOST_CATEGORIES = 1000
FEWEST_BESIDE_CODE, FAR = 4, 3
_NINES = re.compile(r"-?9{2,}")
TRUTH = {"true": 1.0, "false": 0.0}
_WITH_UNIT = re.compile(r"[-+]?[$€£¥]\s*[\d.,]+|[-+]?\d[\d., ]*\s*[%$€£¥]|#.*[!?]")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d)?.*")


class Feature(NamedTuple):
    """A column that a model gets."""

    column: Column
    values: Array
    """Each row's number, or the place of its category. NaN marks a gap."""
    gap_spellings: tuple[str, ...]


def infer_feature(name: str, cells: Cells, is_category: bool) -> Feature:
    """Raises CellError where it is neither numbers nor a few words."""
    if is_category:
        if len(names := cells.named()[0]) > MOST_CATEGORIES:
            raise CellError(0, f"it has over {MOST_CATEGORIES:,} different values")
        return encode(Column(name=name, categories=tuple(in_order(names))), cells)
    if all(word.lower() in TRUTH for word in cells.words):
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


def encode(column: Column, cells: Cells) -> Feature:
    values = _places(column, cells) if column.categories else as_numbers(cells)
    if column.gap_code is not None:
        values = np.where(values == column.gap_code, np.nan, values)
    return Feature(column, values.astype(np.float32), cells.gap_spellings)


def without_gap_code(feature: Feature) -> Feature:
    """A number such as -999 that lies far from all the others stands for a gap. As a value it would
    be all of the column's spread."""
    column, values, spellings = feature
    for code in (
        [] if column.categories else map(float, (np.fmin.reduce(values), np.fmax.reduce(values)))
    ):
        if not _NINES.fullmatch(f"{code:.0f}" if code.is_integer() else ""):
            continue
        others = np.unique(values[(values != code) & ~np.isnan(values)])
        if len(others) < FEWEST_BESIDE_CODE or np.mean(values == code) >= 0.5:
            continue
        if code < 0 <= others[0] or np.abs(others - code).min() > FAR * np.ptp(others):
            note(
                f"In {column.name!r}, {code:.0f} lies far from the other values, and counts as a "
                "gap. --scale none keeps it."
            )
            marked = column.model_copy(update={"gap_code": code})
            return Feature(marked, np.where(values == code, np.nan, values), spellings)
    return feature


def as_numbers(cells: Cells) -> Array:
    """With NaN for a gap."""
    for index, word in enumerate(cells.words):
        if word.lower() not in TRUTH:
            raise _not_a_number(cells, index)
    if (huge := np.abs(cells.numbers) > np.finfo(np.float32).max).any():
        raise CellError(int(huge.argmax()), f"{cells.numbers[huge][0]:g} is too large")
    if not cells.words:
        return cells.numbers
    truths = np.array([*(TRUTH[word.lower()] for word in cells.words), np.nan])
    return np.where(cells.word_of >= 0, truths[cells.word_of], cells.numbers)


def one_hot(columns: list[Column], values: Array) -> Array:
    """Takes rows by columns, and gives rows by features."""
    if not any(column.categories for column in columns):
        return values
    x, start = np.zeros((len(values), sum(len(c.features) for c in columns)), np.float32), 0
    for column, own in zip(columns, values.T, strict=True):
        part, gaps = x[:, start : start + len(column.features)], np.isnan(own)
        if column.categories:
            part[np.flatnonzero(~gaps), own[~gaps].astype(np.intp)] = 1
            part[gaps] = np.nan
        else:
            part[:, 0] = own
        start += len(column.features)
    return x


def _places(column: Column, cells: Cells) -> Array:
    (names, rows), known = cells.named(), {name: i for i, name in enumerate(column.categories)}
    respelt: dict[str, float] = {}
    for name, place in known.items():
        respelt[plain_spelling(name)] = np.nan if plain_spelling(name) in respelt else place
    places = np.array([known.get(n, respelt.get(plain_spelling(n), np.nan)) for n in names], float)
    if unknown := [names[index] for index in np.flatnonzero(np.isnan(places))[:8]]:
        warn(
            f"The column {column.name!r} has values that the schema lacks, which count as gaps: "
            f"{', '.join(repr(name[:40]) for name in unknown)}."
        )
    return np.asarray(np.r_[places, np.nan][rows])


def _not_a_number(cells: Cells, index: int) -> CellError:
    cause, is_alone = (
        f"{cells.words[index][:40]!r} is not a number",
        np.sum(cells.word_of >= 0) == 1,
    )
    return CellError(_first_row(cells, index), cause, may_be_codes=True, is_of_one_cell=is_alone)


def _first_row(cells: Cells, index: int) -> int:
    return int(np.argmax(cells.word_of == index))
