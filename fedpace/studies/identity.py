"""Telling when two runs are the same, so that a study can reuse the runs that it has."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedpace.common.config import Config
from fedpace.common.config.algorithm import PRESETS
from fedpace.common.config.key_rules import KEY_RULES, OnResume
from fedpace.common.config.settings import Settings, flatten
from fedpace.common.data import tff_layout
from fedpace.common.errors import InputError
from fedpace.common.files import file_sha256
from fedpace.common.model.global_model import weights_file
from fedpace.common.plugins import Plugin, imports_digest
from fedpace.data_prep.files import is_system_file

DIGEST_LENGTH = 10
FREE_KEYS = {key for key, rule in KEY_RULES.items() if rule.resume is OnResume.FREE}
_DEFAULTS = flatten(Config().model_dump(mode="json"))


def changed_settings(config: Config) -> Settings:
    """Return the settings that are not defaults, so that adding a key changes no digest."""
    values = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in values.items() if value != _DEFAULTS.get(key)}


class Alias(NamedTuple):
    """The two settings in which equivalent runs may differ, as FedAvg and FedProx with mu 0 do."""

    name: str
    """A preset's name only chooses defaults, and the config already holds those."""
    partial_work: str

    @classmethod
    def of(cls, config: Config) -> Self:
        """Return those settings of a config."""
        return cls(config.algorithm.name, config.algorithm.partial_work)

    def settings(self) -> Settings:
        """Return them by dotted key, without the name of a custom algorithm."""
        shown = self._asdict() if self.name in PRESETS else {"partial_work": self.partial_work}
        return {f"algorithm.{key}": value for key, value in shown.items()}


def equivalent_configs(config: Config, aliases: Iterable[Alias]) -> Iterator[Config]:
    """Yield the config under each of the other aliases that would train the same model."""
    given, stragglers = Alias.of(config), config.stragglers
    all_finish = not (stragglers.share or stragglers.deadline or config.fleet.members)
    for other in aliases:
        same_code = other.name == given.name or {other.name, given.name} <= PRESETS.keys()
        same_work = all_finish or other.partial_work == given.partial_work
        if other != given and same_code and same_work:
            yield config.with_values(algorithm=other._asdict())


class Digests:
    """A hasher of settings. Files count by their content, so they may move but not change."""

    def __init__(self, study: Path) -> None:
        self._study = study.resolve()
        self._known: dict[Path, str] = {}
        self._imports = cache(imports_digest)

    def of(self, settings: Settings) -> str:
        """Return a digest of those settings that affect a run's result."""
        relevant = {k: self._value(k, v) for k, v in settings.items() if k not in FREE_KEYS}
        return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()[
            :DIGEST_LENGTH
        ]

    def _value(self, key: str, value: Any) -> Any:
        if not (isinstance(value, str) and Path(value).is_absolute()):
            return value
        try:
            if key == "data.path":
                return [self._content(path) for path in tff_layout.find_pair(Path(value))]
            if key == "model.weights":
                return self._content(weights_file(value))
            if code := Plugin.named(value):
                return [self._content(code.file), code.member, self._imports(value)]
            return self._content(Path(value))
        except OSError as error:
            raise InputError(
                f"{key}: cannot read {error.filename}: {error.strerror}. Check the path."
            ) from error

    def _content(self, path: Path) -> str:
        if path not in self._known:
            if path.is_dir():
                parts = [
                    (str(p.relative_to(path)), file_sha256(p)) for p in sorted(self._files(path))
                ]
                self._known[path] = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
            else:
                self._known[path] = file_sha256(path)
        return self._known[path]

    def _files(self, folder: Path) -> Iterator[Path]:
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [
                n for n in folders if not is_system_file(n) and Path(parent, n) != self._study
            ]
            paths = (Path(parent, name) for name in files if not is_system_file(name))
            yield from filter(Path.is_file, paths)
