"""A study file: the settings that its runs share, and what it varies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator

from fedpace.common.config import Count, Section
from fedpace.common.config.settings import Settings, anchor_paths, flatten, read_toml
from fedpace.common.errors import InputError, suggest
from fedpace.data_prep.files import entries
from fedpace.data_prep.options import COLUMN_LISTS
from fedpace.data_prep.sources import NAMES

SHIPPED = Path(__file__).with_name("shipped")
RUN_LIMIT = 100_000
# A list under one of these keys is a single value, not a sweep.
LIST_KEYS = (
    "prepare.shape",
    *(f"prepare.{name}" for name in COLUMN_LISTS),
    "train.class_weight",
    "submodel.widths",
    "prepare.labels",
    "algorithm.personal_layers",
)
Seeds = Annotated[int, Field(ge=1, le=RUN_LIMIT)] | list[Annotated[int, Field(ge=0)]]
SEED_KEYS = "study.seeds", "study.tuning_seeds"


class Options(Section):
    """The table [study] of a study file."""

    title: str | None = None
    seeds: Seeds = 3
    tuning_seeds: Seeds | None = None
    needs: str | None = None
    target: Annotated[float, Field(gt=0)] | None = None
    last: Count = 3
    baseline: str | None = None
    widen: bool = True

    @field_validator("seeds", "tuning_seeds")
    @classmethod
    def _distinct(cls, seeds: int | list[int]) -> int | list[int]:
        if isinstance(seeds, list) and not 0 < len(seeds) == len(set(seeds)):
            raise ValueError("should be a count, or a list of different seeds")
        return seeds

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Read and check the study.* keys among the settings."""
        try:
            return cls.model_validate(subtable("study", settings))
        except ValidationError as errors:
            error = errors.errors()[0]
            key = f"study.{error['loc'][0]}"
            if error["type"] == "extra_forbidden":
                hint = suggest(key, (f"study.{name}" for name in cls.model_fields))
                raise InputError(f"Unknown key {key}. {hint}") from errors
            cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InputError(f"{key} = {settings[key]!r} {cause}.") from errors


@dataclass
class Design:
    """A study as its file describes it: shared settings, a grid, datasets and arms."""

    name: str
    shared: Settings
    """The config keys, prepare.* and study.* that all runs share."""
    grid: dict[str, list[Any]]
    datasets: dict[str, Settings]
    arms: dict[str, Settings]

    @classmethod
    def read(cls, study: str | Path) -> Self:
        """Read a study file, or the shipped study of that name."""
        path = Path(study)
        shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
        if not path.is_file() and str(study) in shipped:
            return cls.of(read_toml(shipped[str(study)]), str(study), SHIPPED, Path.cwd())
        if shipped and not path.is_file() and not path.suffix:
            raise InputError(
                f"There is no study file {study}. Give a TOML file, or the name of a shipped "
                f"study: {', '.join(shipped)}."
            )
        return cls.of(read_toml(path), path.stem, path.parent, path.parent)

    @classmethod
    def of(cls, tables: Mapping[str, Any], name: str, folder: Path, sources: Path) -> Self:
        """Build a design from a study file's tables.

        Paths in config keys are relative to `folder`, and those in prepare.* to `sources`.
        """
        rest = dict(tables)

        def settings_of(table: Any, title: str) -> Settings:
            if not isinstance(table, Mapping):
                raise InputError(f"{title} should be a table of settings, under [{title}].")
            return {
                k: resolve_paths(k, value, folder, sources) for k, value in flatten(table).items()
            }

        def named(title: str) -> dict[str, Settings]:
            members = rest.pop(title, {})
            if not isinstance(members, Mapping):
                raise InputError(
                    f"Write each of the {title} as a table of its own: [{title}.NAME]."
                )
            return {key: settings_of(table, f"{title}.{key}") for key, table in members.items()}

        axes = settings_of(rest.pop("grid", {}), "grid")
        grid = {key: values_of(key, value) for key, value in axes.items()}
        datasets, arms = named("datasets"), named("arms")
        return cls(name, settings_of(rest, "study"), grid, datasets, arms)

    def check(self) -> None:
        """Refuse keys that are in the wrong table. Values are checked later, run by run."""
        single = {"the top level": self.shared}
        single |= {f"[datasets.{name}]": table for name, table in self.datasets.items()}
        varied = {"[grid]": self.grid} | {f"[arms.{n}]": table for n, table in self.arms.items()}
        for where, table in (single | varied).items():
            for key, value in table.items():
                if where in single and key not in SEED_KEYS and is_sweep(key, value):
                    raise InputError(f"{key} is a list at {where}. To vary it, put it in [grid].")
                if where in varied and value == []:
                    raise InputError(f"{key} in {where} has no values. Give at least one.")
                if table is self.shared or (
                    where in single and key in ("study.target", "study.needs")
                ):
                    continue
                if key == "seed":
                    raise InputError(f"seed cannot be set in {where}. Use study.seeds.")
                if key.startswith("study."):
                    raise InputError(f"{key} cannot be set in {where}. It belongs in [study].")
        for name in self.grid.get("dataset", []):
            lookup(str(name), self.datasets, "datasets")

    def without_missing_data(self) -> tuple[Self, list[str]]:
        """Return the design without the datasets whose source is missing, and a warning for each.

        It is an error if no dataset is left, or if a missing one was asked for by name.
        """
        missing = {}
        for name in self.grid.get("dataset") or self.datasets or [""]:
            settings = self.shared | self.datasets.get(name, {})
            source, what = settings.get("prepare.source"), settings.get("study.needs")
            if what and source and source not in NAMES and not Path(source).exists():
                key = f"datasets.{name}.prepare.source" if name else "prepare.source"
                missing[name] = f"needs {what}, and {source} does not exist. Give {key}=FOLDER."
        if not missing:
            return self, []
        kept = [name for name in self.datasets if name not in missing]
        if not kept or "dataset" in self.grid:
            name, cause = next(iter(missing.items()))
            raise InputError(f"{f'The dataset {name}' if name else 'The study'} {cause}")
        warnings = [f"The dataset {name} is left out. It {text}" for name, text in missing.items()]
        return replace(self, grid={"dataset": kept} | self.grid), warnings


def lookup(name: str, known: Mapping[str, Settings], title: str) -> Settings:
    """Return the settings of the arm or dataset of that name."""
    if name not in known:
        hint = f"It has: {', '.join(known)}." if known else f"It has no [{title}.NAME] tables."
        raise InputError(f"{name!r} is not among the study's {title}. {hint}")
    return known[name]


def subtable(table: str, settings: Settings) -> Settings:
    """Return the keys of one table that are set, without its prefix."""
    prefix = f"{table}."
    given = {key: value for key, value in settings.items() if value is not None}
    return {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}


def is_sweep(key: str, value: Any) -> bool:
    """Return whether a value is a list of alternatives for the key."""
    if not isinstance(value, list):
        return False
    if key in LIST_KEYS:
        return any(isinstance(item, list) for item in value)
    return not any(isinstance(item, Mapping) for item in value)


def values_of(key: str, value: Any) -> list[Any]:
    """Return a sweep's values, or a single value as a list of one."""
    return list(value) if is_sweep(key, value) else [value]


def resolve_paths(key: str, value: Any, folder: Path, sources: Path) -> Any:
    """Return a value with its paths made absolute."""
    if is_sweep(key, value):
        return [resolve_paths(key, item, folder, sources) for item in value]
    if key not in ("prepare.source", "prepare.images", "prepare.like") or not (
        value and isinstance(value, str)
    ):
        return anchor_paths({key: value}, folder)[key]
    if value not in NAMES:
        return str((sources / Path(value).expanduser()).resolve())
    # As in `fedpace prepare`, a non-empty folder wins over a built-in source of the same name.
    folders = (path for path in (sources / value, Path(value)) if path.is_dir() and entries(path))
    return next((str(path.resolve()) for path in folders), value)
