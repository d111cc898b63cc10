"""Several named arrays as one sample's inputs, such as x_image and x_age. Bad ones raise
ValueError."""

import re

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.schema import Column, Schema
from fedpace.common.errors import quoted_list
from fedpace.data_prep import limits
from fedpace.data_prep.numeric import are_ids, are_tokens
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array

_IDS = re.compile(r"(.*_)?(ids?|tokens?|users?|items?)", re.IGNORECASE)


def pack(arrays: dict[str, Array], like: Schema | None) -> tuple[Column, ...]:
    """Replace the arrays named x_NAME by one flat x, and return them as its columns."""
    named = {name[2:]: arrays.pop(name) for name in sorted(arrays) if name.startswith("x_")}
    if not named:
        return ()
    if "x" in arrays:
        raise ValueError(f"it has both x and x_{min(named)}. Give each input a name, as in x_image")
    if any(a.ndim == 0 or a.dtype.kind not in "biuf" or not a.size for a in named.values()):
        raise ValueError("each named input must be an array of numbers")
    if len({len(array) for array in named.values()}) > 1:
        raise ValueError(
            f"the inputs [{quoted_list(list(named))}] differ in their numbers of samples"
        )
    columns = tuple(Column(name=name, shape=array.shape[1:]) for name, array in named.items())
    if like and like.columns and like.columns != columns:
        wanted = ", ".join(f"x_{column.name} of shape {column.shape}" for column in like.columns)
        raise ValueError(f"the schema's inputs are {wanted}")
    limits.check_table("The data, at 4 bytes a value,", 4 * sum(a.size for a in named.values()))
    # A model gets pixels from 0 to 1, as it does those of any image.
    parts = (
        a / np.float32(255) if a.dtype == np.uint8 and a.ndim > 2 else a for a in named.values()
    )
    arrays["x"] = np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)
    return columns


def id_ranges(x: Array, columns: tuple[Column, ...], options: PrepareOptions) -> tuple[int, ...]:
    """Return `Schema.id_ranges`. An input holds ids by its flag, its name or its values."""
    flagged = {
        name.removeprefix("x_") for text in options.embedding_columns for name in text.split(",")
    }
    for name in sorted(flagged - {column.name for column in columns}):
        raise ValueError(f"--embedding-columns names {name!r}, and it has no input x_{name}")
    ranges: list[int] = []
    for column in columns:
        values = x[:, len(ranges) : len(ranges) + column.width]
        seems_ids = _IDS.fullmatch(column.name) or are_tokens(values, is_table=False)
        is_id = column.name in flagged or bool(
            seems_ids and not column.shape[1:] and are_ids(values)
        )
        if is_id and not are_ids(values):
            raise ValueError(
                f"x_{column.name} cannot be looked up, which needs whole numbers from 0"
            )
        if is_id and column.name not in flagged:
            note(f"{column.name!r} holds ids for a model to look up, so it is not scaled.")
        ranges += [int(np.nanmax(values, initial=0)) + 1 if is_id else 0] * column.width
    return tuple(ranges) if any(ranges) else ()
