"""From a TOML file and KEY=VALUE words to a checked Config, by way of dotted keys."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from common.config import Config
from common.errors import InputError, suggest

Settings = dict[str, Any]


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tables.items():
        is_table = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


KEYS = list(flatten(Config().model_dump()))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def from_file(path: Path) -> Settings:
    return anchor_paths(flatten(read_toml(path)), path.parent)


def from_words(words: Iterable[str]) -> Settings:
    """An empty value stands for the key's default."""
    settings: Settings = {}
    for word in words:
        key, equals, value = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, such as algorithm.mu=0.1, and got {word!r}.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        settings[key] = (value[1:-1] if quoted else value) or None
    return anchor_paths(settings, Path.cwd())


def from_arguments(arguments: list[str]) -> Settings:
    """A command's `[CONFIG.toml] [KEY=VALUE ...]`."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return override(from_file(Path(arguments[0])), from_words(arguments[1:]))
    return from_words(arguments)


def anchor_paths(settings: Settings, folder: Path) -> Settings:
    """Make paths absolute, so that a run resumes from any folder."""
    anchored = dict(settings)
    for key, marker in (("data.path", ""), ("model.name", ".py:")):
        value = settings.get(key)
        if isinstance(value, str) and value and marker in value:
            anchored[key] = str((folder / Path(value).expanduser()).resolve())
    return anchored


def override(base: Settings, changes: Settings) -> Settings:
    alternatives = {"train.epochs", "train.steps"}
    replaced = alternatives if alternatives & changes.keys() else set()
    return {key: value for key, value in base.items() if key not in replaced} | changes


def to_config(settings: Settings) -> Config:
    tables: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in KEYS:
            raise InputError(f"Unknown key {key}. {_suggest_key(key)}")
        if value is not None:
            section, _, name = key.rpartition(".")
            (tables.setdefault(section, {}) if section else tables)[name] = value
    try:
        return Config.model_validate(tables)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"][:2]))
        cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if key in KEYS:
            cause = f"{key} = {error['input']!r} {cause}{'' if cause.endswith('.') else '.'}"
        raise InputError(cause) from errors


def _suggest_key(key: str) -> str:
    # A right name in the wrong table, or a table's name alone, is nearer than any spelling.
    name = key.rpartition(".")[2]
    return suggest(key, [known for known in KEYS if name in known.split(".")] or KEYS)
