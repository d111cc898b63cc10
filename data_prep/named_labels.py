"""Several labels by name, each a class or a number. Bad ones raise ValueError."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from fedpace.common.console import note
from fedpace.common.data.agreement import key_of, position_of
from fedpace.common.data.schema import ANSWERS, Column
from fedpace.common.data.spellings import in_order, number_name, numbered_classes
from fedpace.common.errors import quoted_list, short_list
from fedpace.data_prep import limits
from fedpace.data_prep.labels import MAX_CLASS_CODES, with_one_spelling
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables.columns import ParsedColumn


def encode(
    labels: Mapping[str, Array], options: PrepareOptions
) -> tuple[tuple[Column, ...], Array]:
    """Return the targets, and each sample's row of them with the classes one-hot. A label of text
    is a class, and is missing where it is empty."""
    like = options.like_schema
    known = {key_of(target): target for target, _ in like.label_spans} if like else {}
    if like and known.keys() != {name.casefold() for name in labels}:
        raise ValueError(f"the schema's labels are [{quoted_list(like.label_columns)}]. Give those")
    if options.labels:
        raise ValueError("each of these labels has its own classes. Remove --labels")
    order = {key: index for index, key in enumerate(known)}
    names = sorted(labels, key=lambda name: order.get(name.casefold(), 0))
    pairs = [_encoded(name, labels[name], known.get(name.casefold())) for name in names]
    targets = tuple(target for target, _ in pairs)
    for target in (target for target, values in pairs if not like and np.isnan(values).all()):
        raise ValueError(f"the label {target.name!r} is always missing. Leave it out")
    if (width := sum(target.width for target in targets)) > limits.CLASSES:
        raise ValueError(f"the labels have over {limits.CLASSES:,} classes in all. Merge some")
    limits.check_table("A number for each row and class", 4 * len(pairs[0][1]) * width)
    if not like:
        kinds = (f"{t.width} classes" if t.categories else "a number" for t in targets)
        found = [f"{t.name!r} as {kind}" for t, kind in zip(targets, kinds, strict=True)]
        note(f"The labels are read as follows: {', '.join(found[:8])}{' ...' * bool(found[8:])}.")
    rows = (
        np.where(np.isnan(values), np.nan, values == np.arange(target.width, dtype=np.float32))
        if target.categories
        else values
        for target, values in pairs
    )
    return targets, np.hstack(list(rows), dtype=np.float32)


def as_names(name: str, y: Array, options: PrepareOptions) -> Array:
    """Return an array's labels as text if they are classes, which its type tells, and otherwise as
    numbers."""
    if y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and y.sum(1).max() == 1:
        return np.where(y.any(axis=1), y.argmax(axis=1).astype(str), "")
    if y.ndim != 1 or y.dtype.kind not in "biufSU":
        raise ValueError(f"y_{name} must hold one label for each sample, or a row with a single 1")
    like = options.like_schema
    stated = {key_of(target): target.categories for target, _ in like.label_spans} if like else {}
    if y.dtype.kind in "SU":
        cells = ParsedColumn.read(pa.array(y.astype(str)), ".")
        cells = cells.resolve_missing(stated.get(name.casefold(), ()), is_label=True)
        return np.where(np.isnan(cells.numbers) & (cells.word_of < 0), "", y.astype(str))
    distinct, rows = np.unique(y.astype(np.float64), return_inverse=True)
    names = ["" if np.isnan(value) else number_name(value) for value in distinct.tolist()]
    is_answer = set(names) <= {"0", "1", ""}
    is_code = y.dtype.kind != "f" and bool(len(names) <= MAX_CLASS_CODES or numbered_classes(names))
    is_class = is_answer or is_code or options.stated_task == "classification"
    if not stated.get(name.casefold(), is_class):
        return y.astype(np.float64)
    return np.asarray(np.array(names)[rows])


def _encoded(name: str, y: Array, known: Column | None) -> tuple[Column, Array]:
    """Return a target, and a column with each sample's number or the index of its class."""
    if y.dtype.kind != "U":
        with np.errstate(over="ignore"):
            if np.isinf(y := y.astype(np.float32)).any():
                raise ValueError(f"the label {name!r} of sample {np.isinf(y).argmax()} is infinite")
        return known or Column(name=name), y[:, None]
    distinct, rows = np.unique(
        with_one_spelling(y, known.categories if known else ()), return_inverse=True
    )
    names = [each for each in distinct.tolist() if each]
    if len(names) > limits.CLASSES or max(map(len, names), default=0) > limits.LABEL_LENGTH:
        raise ValueError(f"the label {name!r} has too many or too long values to be a class")
    own = ANSWERS if set(names) <= set(ANSWERS) else numbered_classes(names) or in_order(names)
    target = known or Column(name=name, categories=tuple(own))
    places = {each: position_of(each, target.categories) for each in names}
    for unknown in (each for each, place in places.items() if place is None):
        raise ValueError(
            f"the label {name!r} has {unknown!r}, which is not among the schema's classes "
            f"{short_list(list(target.categories))}. Correct it"
        )
    indices = np.array([places.get(each, np.nan) for each in distinct.tolist()], np.float32)
    return target, indices[rows, None]
