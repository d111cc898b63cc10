"""Reading the columns that are no features: times, sides, weights and subjects."""

from datetime import UTC

import numpy as np
import pyarrow as pa

from fedpace.common.data import dates
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables.columns import CellError
from fedpace.data_prep.sources.tables.features import as_numbers
from fedpace.data_prep.sources.tables.joined import TableColumn
from fedpace.data_prep.sources.tables.names import Hint, hint_of
from fedpace.data_prep.splits import Side, side_of

_YES, _NO = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "false", "f", "no", "n"}
MOST_SIDE_NAMES = 12


def holds_dates(column: TableColumn) -> bool:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return False
    first = [cell for array in column.arrays[:3] for cell in array.drop_null()[:20].to_pylist()]
    found = [dates.is_date(cell.strip()) for cell in first if len(cell) > 4]
    return 2 * sum(found) > len(found)


def read_times(column: TableColumn) -> Array:
    """Numbers that are in the same order as the rows' dates or numbers. A gap comes first, so that
    its row is trained on."""
    if not holds_dates(column):
        numbers = as_numbers(column.cells())
        return np.where(np.isnan(numbers), -np.inf, numbers)
    texts = column.texts
    known = np.flatnonzero(~texts.are_gaps)
    cells = texts.distinct.take(known).to_pylist()
    try:
        readings = dates.readings(cells)
    except dates.DateError as error:
        cause = f"{cells[error.index][:40]!r} is no date like the others"
        raise CellError(texts.first_row(known[error.index]), cause) from None
    seconds = ([m.replace(tzinfo=m.tzinfo or UTC).timestamp() for m in each] for each in readings)
    first, *others = (np.unique(each, return_inverse=True)[1] for each in seconds)
    for differ in (other != first for other in others if (other != first).any()):
        raise CellError(
            texts.first_row(known[differ.argmax()]),
            "nothing says whether the day or the month comes first in "
            f"{cells[differ.argmax()]!r}, so write the year first",
        )
    ranks = np.full(len(texts.distinct), -np.inf)
    ranks[known] = first
    return np.asarray(ranks[texts.index_of])


def side_names(column: TableColumn) -> list[Side | None]:
    """What each of its different cells stands for. It is empty if they are many."""
    if len(column.texts.distinct) > MOST_SIDE_NAMES:
        return []
    texts, hint = column.texts.distinct.to_pylist(), hint_of(column.title)
    if hint in (Hint.IS_TRAIN, Hint.IS_TEST) and {t.lower() for t in texts} <= _YES | _NO:
        return [Side((text.lower() in _YES) == (hint is Hint.IS_TEST)) for text in texts]
    return [side_of(text[:100]) for text in texts]


def read_sides(column: TableColumn) -> Array:
    sides, texts = side_names(column) or [None], column.texts
    if None in sides:
        index = sides.index(None)
        cause = f"{texts.distinct[index].as_py()[:40]!r} is not train, test or validation"
        raise CellError(texts.first_row(index), cause)
    return np.asarray(np.array(sides, np.int8)[texts.index_of])


def read_weights(column: TableColumn, trained: Array) -> Array:
    """Only the rows that are `trained` on need one."""
    weights = as_numbers(column.cells())
    weights = np.where(np.isnan(weights) & ~trained, 1, weights)
    if np.isnan(weights).any():
        raise CellError(int(np.isnan(weights).argmax()), "the weight is missing")
    if (weights < 0).any():
        raise CellError(int(weights.argmin()), "a weight cannot be negative")
    return weights


def read_subjects(column: TableColumn) -> Array:
    """A number for each row. One with a gap is a subject of its own."""
    rows = column.texts.index_of
    return np.where(column.texts.are_gaps[rows], -1 - np.arange(len(rows)), rows)
