"""The labels of a study's scenarios, arms and values, for the report and for file names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpace.common.errors import InputError

Value = bool | int | float | str
Choices = dict[str, Value]

# Their values are shown without the key.
_NAME_KEYS = ("algorithm.name", "selection.name", "dataset")


def by_label(key: str, values: list[Any]) -> dict[Value, Any]:
    """Return an axis's values under short labels that tell them apart."""
    for index, value in enumerate(values):
        if _parsed(value) in map(_parsed, values[:index]):
            raise InputError(f"{key} lists {value!r} twice. Remove one.")
    shown = {_short_value(value): value for value in values}
    if len(shown) == len(values):
        return shown
    return {v if isinstance(v, str) else f"#{n}": v for n, v in enumerate(values, start=1)}


def union(values: list[Any], others: list[Any]) -> list[Any]:
    """Return `values`, followed by those of `others` that are new."""
    return values + [other for other in others if _parsed(other) not in map(_parsed, values)]


def label(choices: Mapping[str, Value]) -> str:
    """Return chosen values as a label, such as "fedprox, mu=0.1"."""
    return ", ".join(
        value_text(value) if key in _NAME_KEYS else f"{short_key(key)}={value_text(value)}"
        for key, value in choices.items()
    )


def short_key(key: str) -> str:
    """Return a key without a prefix that a label can do without."""
    return key.removeprefix("algorithm.").removeprefix("prepare.")


def value_text(value: Any) -> str:
    """Format a value as a user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def slug(words: str, limit: int = 80) -> str:
    """Return a form of the words that is a safe file name on any system."""
    plain = re.sub(r"[^a-z0-9.]+", "-", words.lower().replace("=", ""))
    return plain[:limit].strip("-.")


def _parsed(value: Any) -> Any:
    """Parse a number or a boolean from the command line as a study file would."""
    if isinstance(value, str) and re.fullmatch(r"[-+.\deE]+", value):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return {"true": True, "false": False}.get(value, value) if isinstance(value, str) else value


def _short_value(value: Any) -> Value:
    value = _parsed(value)
    if isinstance(value, list):
        names = (item.get("name", "?") if isinstance(item, Mapping) else item for item in value)
        return "+".join(map(value_text, names))
    if isinstance(value, bool | int | float):
        return value
    if value is None or value == "":
        return "default"
    return Path(str(value)).name if Path(str(value)).is_absolute() else str(value)
