"""Reading the columns that are not features: times, splits, weights and subjects."""

from datetime import UTC

import numpy as np
import pyarrow as pa

from fedpace.common.data import dates
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables.columns import CellError, is_text_type
from fedpace.data_prep.sources.tables.features import as_numbers
from fedpace.data_prep.sources.tables.heuristics import NameHint, name_hint
from fedpace.data_prep.sources.tables.joined import TableColumn
from fedpace.data_prep.splits import SplitId, split_id_of

_YES, _NO = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "false", "f", "no", "n"}
MAX_SPLIT_NAMES = 12


def holds_dates(column: TableColumn) -> bool:
    """Return whether a column holds dates, judging by its type or its first cells."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    if not is_text_type(column.type):
        return False
    first = [cell for array in column.arrays[:3] for cell in array.drop_null()[:20].to_pylist()]
    found = [dates.is_date(cell.strip()) for cell in first if len(cell) > 4]
    return 2 * sum(found) > len(found)


def read_times(column: TableColumn) -> Array:
    """Return numbers that sort as the rows' dates or numbers do.

    A missing time sorts first, so that its row is trained on.
    """
    if not holds_dates(column):
        numbers = as_numbers(column.cells())
        return np.where(np.isnan(numbers), -np.inf, numbers)
    texts = column.texts
    known = np.flatnonzero(~texts.is_missing)
    cells = texts.distinct.take(known).to_pylist()
    try:
        parsings = dates.parse_column(cells)
    except dates.DateError as error:
        cause = f"{cells[error.index][:40]!r} is not a date like the others"
        raise CellError(texts.first_row(known[error.index]), cause) from None
    seconds = ([m.replace(tzinfo=m.tzinfo or UTC).timestamp() for m in each] for each in parsings)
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


def split_ids_of_cells(column: TableColumn) -> list[SplitId | None]:
    """Return the split that each distinct cell names, or an empty list if there are many cells."""
    if len(column.texts.distinct) > MAX_SPLIT_NAMES:
        return []
    texts, hint = column.texts.distinct.to_pylist(), name_hint(column.title)
    if hint in (NameHint.IS_TRAIN, NameHint.IS_TEST) and {t.lower() for t in texts} <= _YES | _NO:
        return [SplitId((text.lower() in _YES) == (hint is NameHint.IS_TEST)) for text in texts]
    return [split_id_of(text[:100]) for text in texts]


def read_split_ids(column: TableColumn) -> Array:
    """Return each row's `SplitId`."""
    split_ids, texts = split_ids_of_cells(column) or [None], column.texts
    if None in split_ids:
        index = split_ids.index(None)
        cause = f"{texts.distinct[index].as_py()[:40]!r} is not train, test or validation"
        raise CellError(texts.first_row(index), cause)
    return np.asarray(np.array(split_ids, np.int8)[texts.index_of])


def read_weights(column: TableColumn, trained: Array) -> Array:
    """Return each row's sample weight. Only the rows in the mask `trained` need to have one."""
    weights = as_numbers(column.cells())
    weights = np.where(np.isnan(weights) & ~trained, 1, weights)
    if np.isnan(weights).any():
        raise CellError(int(np.isnan(weights).argmax()), "the weight is missing")
    if (weights < 0).any():
        raise CellError(int(weights.argmin()), "a weight cannot be negative")
    return weights


def read_subjects(column: TableColumn) -> Array:
    """Return each row's subject as a number. A row without one is a subject of its own."""
    rows = column.texts.index_of
    return np.where(column.texts.is_missing[rows], -1 - np.arange(len(rows)), rows)
