"""Sources that a Python program passes in memory: data frames, arrays and dictionaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Source
from fedpace.data_prep.sources import arrays


def open_object(name: str, given: Any, options: PrepareOptions) -> Source:
    """Open a data frame, arrays, a list of records or a dictionary of columns as a source."""
    texts = options.like_schema.text_columns if options.like_schema else []
    if isinstance(given, tuple) and 0 < len(given) <= 3:
        given = dict(zip(("x", "y", "user"), given, strict=False))
    elif isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
        keys = dict.fromkeys(key for row in given for key in row)
        given = {key: [row.get(key) for row in given] for key in keys}
    elif hasattr(given, "items") and all(_is_scalar(value) for _, value in given.items()):
        given = {str(key): [value] for key, value in given.items()}
    elif len(texts) == 1 and _are_texts(given):
        given = {texts[0].name: list(given)}
    elif isinstance(given, np.ndarray | list):
        given = {"x": np.asarray(given)[:, None] if np.ndim(given) == 1 else given}
    if isinstance(given, Mapping) and _are_arrays(given):
        if not any(hasattr(value, "columns") for value in given.values()):
            return arrays.open_blocks("NumPy arrays", arrays.read_arrays(given, options), options)
        given = _one_frame(given, options)
    if not (isinstance(given, Mapping) or hasattr(given, "columns")):
        raise ValueError("give a path, a data frame, (x, y), (x, y, user) or a dictionary")
    # Arrow takes a while to import.
    from fedpace.data_prep.sources.tables.readers import read_frame
    from fedpace.data_prep.sources.tables.sheet import SourceTable
    from fedpace.data_prep.sources.tables.table import open_tables

    return open_tables(name, [SourceTable(read_frame(name, given))], options)


def _are_arrays(given: Mapping[str, Any]) -> bool:
    """Return whether these are named arrays, as opposed to columns of which one is called x."""
    inputs = [given[key] for key in given if arrays.holds_arrays([key])]
    return any(isinstance(each, Mapping) or np.ndim(each) > 1 for each in inputs) or (
        "x" in given and "y" in given and given.keys() <= {"x", "y", "user"}
    )


def _is_scalar(value: Any) -> bool:
    return (
        np.isscalar(value)
        or value is None
        or not hasattr(value, "__len__")
        or getattr(value, "ndim", 1) == 0
    )


def _are_texts(given: Any) -> bool:
    return isinstance(given, list | np.ndarray) and all(isinstance(each, str) for each in given)


def _one_frame(given: Mapping[str, Any], options: PrepareOptions) -> Any:
    """Join scikit-learn's frame of features with its separate labels and users."""
    if not (hasattr(given.get("x"), "assign") and given.keys() <= {"x", "y", "user"}):
        raise ValueError("a data frame must come alone, or as the x of (x, y) or (x, y, user)")
    names = {"y": options.label_names, "user": (options.user_column,)}
    beside: dict[str, Any] = {}
    for key in given.keys() - {"x"}:
        columns = np.asarray(given[key]).reshape(len(given[key]), -1).T
        if len(columns) != len(names[key]):
            raise ValueError(f"{key} has {len(columns)} columns. Name each label in label_column")
        beside |= dict(zip(names[key], columns, strict=True))
    return given["x"].assign(**beside)
