"""From a TOML file and KEY=VALUE words to a checked Config, by way of dotted keys."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedpace.common.config import Config, Device
from fedpace.common.config.fleet import GENERATED_TRACE
from fedpace.common.config.fleet_csv import read_fleet, read_text
from fedpace.common.errors import InputError, cause_of, suggest
from fedpace.common.model.pretrained.files import SCHEME, is_pretrained
from fedpace.common.plugins import Plugin

Settings = dict[str, Any]

NESTING_LIMIT = 20
_TOO_DEEP = f"tables or lists that are nested more than {NESTING_LIMIT} deep"
TOML_BYTES = 32 * 10**6
# The parser takes memory by the square of a key's parts, so long keys must not reach it.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{5 * NESTING_LIMIT}}}"""
)


def check_nesting(value: Any, source: str = "The config", depth: int = 0) -> None:
    """Refuse settings that are nested too deeply. Whatever takes settings from a user calls this
    first, so that nothing later runs out of stack."""
    if depth > NESTING_LIMIT:
        raise InputError(f"{source} has {_TOO_DEEP}.")
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            check_nesting(item, source, depth + 1)


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return nested tables as dotted keys."""
    flat: Settings = {}
    for key, value in tables.items():
        is_table = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


KEYS = list(flatten(Config().model_dump()))
CUSTOM_OPTIONS = (
    "algorithm.options.",
    "selection.options.",
    "train.options.",
    "train.part_options.",
    "train.planner_options.",
)
_CLASS_WEIGHTS = "train.class_weight."
# Setting one of these takes the place of the other.
ALTERNATIVES = (
    {"train.epochs", "train.steps"},
    {"fleet.name", "fleet.file", "fleet.devices"},
    {"privacy.epsilon", "privacy.noise_multiplier"},
)
PATH_KEYS = ("data.path", "fleet.file", "fleet.trace", "model.weights")
CODE_KEYS: tuple[str, ...] = (
    "model.name",
    "algorithm.name",
    "selection.name",
    "train.objective",
    "train.part",
)
CODE_KEYS += ("train.planner",)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the tables of a TOML file."""
    if _LONG_KEY.search(text := read_text(path, TOML_BYTES)):
        raise InputError(f"{path} has {_TOO_DEEP}.")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{path} has {_TOO_DEEP}.") from None
    check_nesting(tables, str(path))
    return tables


def from_file(path: Path) -> Settings:
    """Return a config file's settings, with paths relative to the file made absolute."""
    return anchor_paths(flatten(read_toml(path)), path.parent)


def from_words(words: Iterable[str]) -> Settings:
    """Return the settings of KEY=VALUE words. An empty value stands for the key's default."""
    settings: Settings = {}
    for word in words:
        key, equals, value = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, such as algorithm.mu=0.1, and got {word!r}.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        settings[key] = (value[1:-1] if quoted else value) or None
    return anchor_paths(settings, Path.cwd())


def from_arguments(arguments: list[str]) -> Settings:
    """Return the settings of a command's `[CONFIG.toml] [KEY=VALUE ...]`."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return override(from_file(Path(arguments[0])), from_words(arguments[1:]))
    return from_words(arguments)


def anchor_paths(settings: Settings, folder: Path) -> Settings:
    """Make paths absolute, so that a run resumes from any folder."""
    anchored = dict(settings)
    for key in (*PATH_KEYS, *CODE_KEYS):
        value = settings.get(key)
        if (key, value) == ("fleet.trace", GENERATED_TRACE):
            continue
        if not (isinstance(value, str) and value):
            continue
        if key == "model.name" and is_pretrained(value) and not value.startswith(SCHEME):
            # Any other name is more likely a misspelt model, which gets a hint.
            is_path = value.startswith((".", "~")) or (folder / value[:250]).is_dir()
        else:
            is_path = key in PATH_KEYS or bool(Plugin.named(value))
        if is_path:
            anchored[key] = str((folder / Path(value).expanduser()).resolve())
    return anchored


def override(base: Settings, changes: Settings) -> Settings:
    """Return the settings with those changes, each of which replaces its alternatives too."""
    replaced = {key for pair in ALTERNATIVES if pair & changes.keys() for key in pair}
    if any(f"{key}.".startswith(_CLASS_WEIGHTS) for key in changes):
        replaced |= {key for key in base if f"{key}.".startswith(_CLASS_WEIGHTS)}
    return {key: value for key, value in base.items() if key not in replaced} | changes


def nested(settings: Settings) -> dict[str, Any]:
    """Return dotted keys as the tables of a config file."""
    tables: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".", 2)
        table = tables
        for section in sections:
            if not isinstance(table := table.setdefault(section, {}), dict):
                raise InputError(f"{key} and {'.'.join(sections)} are both set. Keep one.")
        table[name] = value
    return tables


def to_config(settings: Settings) -> Config:
    """Return the checked config, or raise an error that names the key."""
    for key in settings:
        if key not in KEYS and not key.startswith((*CUSTOM_OPTIONS, _CLASS_WEIGHTS)):
            raise InputError(f"Unknown key {key}. {_suggest_key(key)}")
    # TOML has no null, so an empty text stands for the default.
    tables = nested({key: value for key, value in settings.items() if value not in (None, "")})
    if file := tables.get("fleet", {}).pop("file", None):
        if tables["fleet"].get("devices"):
            raise InputError("fleet.file and fleet.devices both describe the fleet. Keep one.")
        tables["fleet"]["devices"] = read_fleet(Path(str(file)))
    try:
        return Config.model_validate(tables)
    except ValidationError as errors:
        raise InputError(_explain(errors.errors()[0])) from errors


def differences(before: Config, after: Config) -> list[str]:
    """Return the keys whose values differ."""
    old, new = flatten(before.model_dump()), flatten(after.model_dump())
    return [key for key in old | new if old.get(key) != new.get(key)]


def _explain(error: Mapping[str, Any]) -> str:
    location = error["loc"]
    is_option = any(str(part).endswith("options") for part in location[:2])
    key = ".".join(map(str, location[: 2 + is_option]))
    if key == "fleet.devices" and len(location) > 3:
        key = f"Device {location[2] + 1} of fleet.devices: {location[3]}"
        if error["type"] == "missing":
            return f"{key} is missing."
        if error["type"] == "extra_forbidden":
            return f"{key} is unknown. {suggest(location[3], Device.model_fields)}"
    elif key == "fleet.devices" and error["type"] != "too_long":
        return "Write each device as a table [[fleet.devices]], or give a CSV file as fleet.file."
    elif key not in KEYS and not key.startswith(CUSTOM_OPTIONS):
        return cause_of(error)
    return f"{key} = {repr(error['input'])[:200]} {cause_of(error)}"


def _suggest_key(key: str) -> str:
    # A right name in the wrong table, or a table's name alone, is nearer than any spelling.
    if key.startswith("fleet.devices."):
        return "Write each device as a table [[fleet.devices]], with double brackets."
    name = key.rpartition(".")[2]
    return suggest(key, [known for known in KEYS if name in known.split(".")] or KEYS)
