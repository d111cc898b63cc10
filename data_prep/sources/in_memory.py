"""Sources that a Python program passes in memory: data frames, arrays and dictionaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Source
from fedpace.data_prep.sources import arrays


def open_object(name: str, given: Any, options: PrepareOptions) -> Source:
    """Open a data frame, arrays, a list of records or a dictionary of columns as a source."""
    if isinstance(given, tuple) and 0 < len(given) <= 3:
        given = dict(zip(("x", "y", "user"), given, strict=False))
    elif isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
        keys = dict.fromkeys(key for row in given for key in row)
        given = {key: [row.get(key) for row in given] for key in keys}
    elif hasattr(given, "items") and all(np.ndim(value) == 0 for _, value in given.items()):
        given = {str(key): [value] for key, value in given.items()}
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
    return any(arrays.holds_arrays([key]) and np.ndim(given[key]) > 1 for key in given) or (
        arrays.holds_arrays(given) and "y" in given and given.keys() <= {"x", "y", "user"}
    )


def _one_frame(given: Mapping[str, Any], options: PrepareOptions) -> Any:
    """Join scikit-learn's frame of features with its separate labels and users."""
    if not (hasattr(given.get("x"), "assign") and given.keys() <= {"x", "y", "user"}):
        raise ValueError("a data frame must come alone, or as the x of (x, y) or (x, y, user)")
    names = {"y": options.label_name, "user": options.user_column}
    beside = {
        names[key]: np.asarray(value).reshape(-1) for key, value in given.items() if key != "x"
    }
    return given["x"].assign(**beside)
