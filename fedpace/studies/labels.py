"""How a study's scenarios and arms are named, for people and in file names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpace.common.errors import InputError

Value = bool | int | float | str
Choices = dict[str, Value]

_SPEAK_FOR_THEMSELVES = ("algorithm.name", "selection.name", "dataset")


def distinct(key: str, values: list[Any]) -> dict[Value, Any]:
    """Each of an axis's values, under a short form that tells it from the others."""
    for index, value in enumerate(values):
        if _typed(value) in map(_typed, values[:index]):
            raise InputError(f"{key} lists {value!r} twice.")
    shown = {_brief(value): value for value in values}
    if len(shown) == len(values):
        return shown
    return {v if isinstance(v, str) else f"#{n}": v for n, v in enumerate(values, start=1)}


def joined(values: list[Any], others: list[Any]) -> list[Any]:
    return values + [other for other in others if _typed(other) not in map(_typed, values)]


def label(choices: Mapping[str, Value]) -> str:
    return ", ".join(
        text(value) if key in _SPEAK_FOR_THEMSELVES else f"{short(key)}={text(value)}"
        for key, value in choices.items()
    )


def short(key: str) -> str:
    return key.removeprefix("algorithm.").removeprefix("prepare.")


def text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def slug(words: str, limit: int = 80) -> str:
    """Safe as a file's name on any system."""
    plain = re.sub(r"[^a-z0-9.]+", "-", words.lower().replace("=", ""))
    return plain[:limit].strip("-.")


def _typed(value: Any) -> Any:
    """A number from the command line, as it would be in a file."""
    if isinstance(value, str) and re.fullmatch(r"[-+.\deE]+", value):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return {"true": True, "false": False}.get(value, value) if isinstance(value, str) else value


def _brief(value: Any) -> Value:
    value = _typed(value)
    if isinstance(value, list):
        names = (item.get("name", "?") if isinstance(item, Mapping) else item for item in value)
        return "+".join(map(text, names))
    if isinstance(value, bool | int | float):
        return value
    if value is None or value == "":
        return "default"
    return Path(str(value)).name if Path(str(value)).is_absolute() else str(value)
