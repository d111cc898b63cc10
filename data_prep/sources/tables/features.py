"""From a column's cells to features: numbers as they are, truth as 1 and 0, and words one-hot."""

import re

import numpy as np

from common.console import warn
from common.data.schema import Column
from data_prep.labels import in_order, respelling
from data_prep.source import Array
from data_prep.sources.tables.columns import Cells

FEW_WORDS = 50
MOST_CATEGORIES = 1000
# In more rows than this, words that never repeat are ids.
FEW_ROWS = 10
_TRUTH = {"true": 1.0, "false": 0.0}
_WITH_UNIT = re.compile(r"[-+]?[$€£¥]\s*[\d.,]+|[-+]?\d[\d., ]*\s*[%$€£¥]|#.*[!?]|[-+]?inf(inity)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d)?.*")


class CellError(Exception):
    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


def infer_column(name: str, cells: Cells, is_category: bool) -> Column:
    """Raises CellError where it is neither numbers nor a few words."""
    if is_category:
        if len(names := cells.named()[0]) > MOST_CATEGORIES:
            raise CellError(0, f"it has over {MOST_CATEGORIES:,} different values")
        return Column(name=name, categories=tuple(in_order(names)))
    if all(word.lower() in _TRUTH for word in cells.words):
        return Column(name=name)
    numbers, words = np.sum(~np.isnan(cells.numbers)), np.sum(cells.word_of >= 0)
    for index, word in enumerate(cells.words):
        if numbers >= words or _WITH_UNIT.fullmatch(word.lower()):
            raise _not_a_number(cells, index)
        if _DATE.fullmatch(word):
            raise CellError(_first_row(cells, index), f"{word[:40]!r} is a date or a time")
    names = cells.named()[0]
    if len(names) > FEW_WORDS or len(names) == numbers + words > FEW_ROWS:
        cause = f"it has {len(names):,} different values, such as {cells.words[0][:40]!r}"
        raise CellError(_first_row(cells, 0), cause)
    return Column(name=name, categories=tuple(in_order(names)))


def encode(column: Column, cells: Cells) -> Array:
    """Rows by features, with NaN for a gap."""
    if column.categories:
        return _one_hot(column, cells)
    for index, word in enumerate(cells.words):
        if word.lower() not in _TRUTH:
            raise _not_a_number(cells, index)
    if (huge := np.abs(cells.numbers) > np.finfo(np.float32).max).any():
        raise CellError(int(huge.argmax()), f"{cells.numbers[huge][0]:g} is too large")
    truths = np.array([*(_TRUTH[word.lower()] for word in cells.words), np.nan])
    values = np.where(cells.word_of >= 0, truths[cells.word_of], cells.numbers)
    return values.astype(np.float32)[:, None]


def counts_rows(values: Array) -> bool:
    return len(values) > FEW_ROWS and bool((np.diff(values[:, 0]) == 1).all())


def _one_hot(column: Column, cells: Cells) -> Array:
    (names, rows), known = cells.named(), {name: i for i, name in enumerate(column.categories)}
    same = {name: name if name in known else respelling(name, known) for name in names}
    if unknown := [name for name in names if same[name] is None]:
        warn(
            f"The column {column.name!r} has values that the schema lacks, which count as gaps: "
            f"{', '.join(repr(name[:40]) for name in unknown[:8])}."
        )
    places = np.array([*(known.get(same[name] or "", -1) for name in names), -1])
    options = np.vstack([np.eye(len(known)), np.full(len(known), np.nan)]).astype(np.float32)
    return np.asarray(options[places[rows]])


def _not_a_number(cells: Cells, index: int) -> CellError:
    return CellError(_first_row(cells, index), f"{cells.words[index][:40]!r} is not a number")


def _first_row(cells: Cells, index: int) -> int:
    return int(np.argmax(cells.word_of == index))
