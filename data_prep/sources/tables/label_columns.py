"""Reading several labels from a table: a column for each, or one column that lists them."""

import re

import numpy as np
import pyarrow as pa

from fedpace.common.console import note
from fedpace.common.data.agreement import key_of
from fedpace.common.data.schema import ANSWERS
from fedpace.common.data.spellings import in_order, numbered_classes
from fedpace.data_prep import limits
from fedpace.data_prep.labels import commonest_spellings
from fedpace.data_prep.missing import MISSING_MARKERS
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables import features
from fedpace.data_prep.sources.tables.columns import CellError, is_text_type
from fedpace.data_prep.sources.tables.joined import TableColumn
from fedpace.data_prep.targets import positions_among

_ANSWERS = dict.fromkeys(("true", "t", "yes", "y", "positive", "pos", "present"), 1.0)
_ANSWERS |= dict.fromkeys(("false", "f", "no", "n", "negative", "neg", "absent"), 0.0)
_SEPARATOR, _BRACKETS = re.compile(r"[,;|]"), re.compile(r"\[(.*)\]|\{(.*)\}", re.DOTALL)
_DECIMAL = re.compile(r"\d+(?:,(\d+))?")
# Marks such as 1,5 and 2,25 have few different endings.
MOST_DECIMAL_ENDINGS = 3

Listed = list[list[str] | None]
"""The labels of each of a column's cells, or None where they are missing."""


def read_label(column: TableColumn, options: PrepareOptions, is_coded: bool) -> Array:
    """Return one of several label columns as numbers, with NaN where a cell is missing, or in a
    multitask as the names of classes. `is_coded` says that its numbers stand for classes."""
    task, like = options.stated_task, options.like_schema
    targets = {key_of(target): target for target in like.targets} if like else {}
    known = targets.get(column.title.casefold())
    classes = known.categories if known and known.categories != ANSWERS else ()
    cells = column.cells(classes, is_label=True)
    if task == "regression" or (known and not known.categories):
        return features.as_numbers(cells).astype(np.float32)
    words = np.array([*(_ANSWERS.get(word.lower(), np.inf) for word in cells.words), np.nan])
    answers = np.where(cells.word_of >= 0, words[cells.word_of], cells.numbers)
    is_wrong = ~(np.isnan(answers) | (answers == 0) | (answers == 1))
    if task not in ("classification", "multitask"):
        if is_wrong.any():
            names, indices = cells.named()
            raise CellError(
                row := int(is_wrong.argmax()),
                f"{names[indices[row]][:40]!r} is neither yes nor no, which each of several labels "
                "must be. For numbers add --task regression, and for classes with or without "
                "numbers --task multitask",
            )
        return answers.astype(np.float32)
    is_coded = is_coded or bool(classes) or task == "classification"
    if not (is_wrong.any() or is_coded):
        return np.asarray(np.array([*ANSWERS, ""])[np.nan_to_num(answers, nan=2).astype(int)])
    if not (is_coded or known) and features.is_meant_as_numbers(cells):
        return features.as_numbers(cells)
    if not classes and (codes := column.equal_codes()):
        cells = column.cells([long for _, long in codes], is_label=True)
    names, indices = cells.named()
    if too_long := [name for name in names if len(name) > limits.LABEL_LENGTH]:
        row = int(np.argmax(indices == names.index(too_long[0])))
        raise CellError(row, f"it is over the limit of {limits.LABEL_LENGTH} characters")
    return np.asarray(np.array([*names, ""])[indices])


def listed_labels(column: TableColumn, options: PrepareOptions) -> Listed | None:
    """Return each row's labels if the column lists them, and None if it holds one class."""
    task = options.stated_task
    if task not in (None, "multilabel"):
        return None
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        cells = (cell for array in column.arrays for cell in array.to_pylist())
        return [None if cell is None else list(map(str, cell)) for cell in cells]
    if not (task or is_text_type(column.type)):
        return None
    texts = column.texts.distinct.to_pylist()
    if not (task or _are_lists(texts, column, options)):
        return None
    lists = [None if text and text.lower() in MISSING_MARKERS else _parts(text) for text in texts]
    # An empty cell says that no label applies, unless a whole table has none.
    sizes = [len(array) for array in column.arrays]
    starts = np.cumsum([0, *sizes[:-1]])
    is_filled = np.logical_or.reduceat(~column.texts.rows_with(""), starts).repeat(sizes)
    pairs = zip(column.texts.index_of.tolist(), is_filled, strict=True)
    return [lists[index] if known else None for index, known in pairs]


def multi_hot(lists: Listed, options: PrepareOptions) -> tuple[tuple[str, ...], Array]:
    """Return the labels' names, and for each row 1 where it has a label and 0 where not."""
    pairs = [(row, label) for row, labels in enumerate(lists) for label in labels or ()]
    if longest := [row for row, label in pairs if len(label) > limits.LABEL_LENGTH]:
        raise CellError(longest[0], f"it is over the limit of {limits.LABEL_LENGTH} characters")
    distinct, indices, counts = np.unique(
        [label for _, label in pairs], return_inverse=True, return_counts=True
    )
    if not 0 < len(distinct) <= limits.CLASSES:
        raise CellError(0, f"it must list from 1 to {limits.CLASSES:,} different labels")
    values = commonest_spellings(distinct.tolist(), counts)
    names = options.like_schema.labels if options.like_schema else options.labels
    names = names or numbered_classes(set(values)) or tuple(in_order(set(values)))
    limits.check_table("A yes or no for each row and label", 4 * len(lists) * len(names))
    y = np.zeros((len(lists), len(names)), np.float32)
    y[[row for row, _ in pairs], np.array(positions_among(values, names))[indices]] = 1
    y[[labels is None for labels in lists]] = np.nan
    if not options.stated_task:
        note(
            f"The label column lists labels, {len(names):,} in all, and each is learnt as yes or "
            "no. --task classification takes each cell as one class."
        )
    return names, y


def _parts(text: str) -> list[str]:
    inner = found[1] or found[2] or "" if (found := _BRACKETS.fullmatch(text)) else text
    # NumPy prints an array without commas.
    is_spaced = found and not _SEPARATOR.search(inner)
    parts = re.findall(r"'[^']*'|\"[^\"]*\"|\S+", inner) if is_spaced else _SEPARATOR.split(inner)
    return [name for part in parts if (name := part.strip().strip("'\""))]


def _are_lists(texts: list[str], column: TableColumn, options: PrepareOptions) -> bool:
    """Return whether the cells are in brackets, or join labels most of which also stand alone."""
    texts = [text for text in texts if text.lower() not in MISSING_MARKERS]
    if all(map(_BRACKETS.fullmatch, texts)) and len({len(_parts(text)) for text in texts}) > 1:
        return True
    joined = [text for text in texts if _SEPARATOR.search(text) and text not in options.labels]
    parts = {part for text in joined for part in _parts(text)}
    if not joined or 2 * len(parts & {*texts}) <= len(parts):
        return False
    if not all(numbers := list(map(_DECIMAL.fullmatch, texts))):
        return True
    if options.decimal == "," or len({n[1] for n in numbers if n and n[1]}) <= MOST_DECIMAL_ENDINGS:
        return False
    raise CellError(
        int(column.texts.rows_with(joined[0]).argmax()),
        f"{joined[0]!r} may be a number or two labels. Add --task multilabel, or --task regression",
    )
