"""A study file: the settings that its runs share, and what it varies."""

from collections.abc import Mapping
from dataclasses import dataclass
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
# Their one value is a list.
LIST_KEYS = (
    "prepare.shape",
    *(f"prepare.{name}" for name in COLUMN_LISTS),
    "train.class_weight",
    "prepare.labels",
    "algorithm.personal_layers",
)
Seeds = Annotated[int, Field(ge=1, le=RUN_LIMIT)] | list[Annotated[int, Field(ge=0)]]
SEED_KEYS = "study.seeds", "study.tuning_seeds"


class Options(Section):
    """The table [study]."""

    title: str | None = None
    seeds: Seeds = 3
    tuning_seeds: Seeds | None = None
    needs: str | None = None
    target: Annotated[float, Field(gt=0)] | None = None
    last: Count = 3
    baseline: str | None = None

    @field_validator("seeds", "tuning_seeds")
    @classmethod
    def _distinct(cls, seeds: int | list[int]) -> int | list[int]:
        if isinstance(seeds, list) and not 0 < len(seeds) == len(set(seeds)):
            raise ValueError("should be a count, or a list of different seeds")
        return seeds

    @classmethod
    def of(cls, settings: Settings) -> Self:
        try:
            return cls.model_validate(under("study", settings))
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
    name: str
    shared: Settings
    """Config keys, with prepare.* and study.* among them."""
    grid: dict[str, list[Any]]
    datasets: dict[str, Settings]
    arms: dict[str, Settings]

    @classmethod
    def read(cls, study: str | Path) -> Self:
        """`study` is a file, or the name of a shipped one."""
        path = Path(study)
        shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
        if not path.is_file() and str(study) in shipped:
            return cls.of(read_toml(shipped[str(study)]), str(study), SHIPPED, Path.cwd())
        if shipped and not path.is_file() and not path.suffix:
            raise InputError(f"{study} is no study file, nor one of: {', '.join(shipped)}.")
        return cls.of(read_toml(path), path.stem, path.parent, path.parent)

    @classmethod
    def of(cls, tables: Mapping[str, Any], name: str, folder: Path, sources: Path) -> Self:
        """Config paths start from `folder`, and those under prepare.* from `sources`."""
        rest = dict(tables)

        def layer(table: Any, title: str) -> Settings:
            if not isinstance(table, Mapping):
                raise InputError(f"{title} should be a table of settings, under [{title}].")
            return {k: anchor(k, value, folder, sources) for k, value in flatten(table).items()}

        def named(title: str) -> dict[str, Settings]:
            members = rest.pop(title, {})
            if not isinstance(members, Mapping):
                raise InputError(
                    f"Write each of the {title} as a table of its own: [{title}.NAME]."
                )
            return {key: layer(table, f"{title}.{key}") for key, table in members.items()}

        axes = layer(rest.pop("grid", {}), "grid")
        grid = {key: values_of(key, value) for key, value in axes.items()}
        datasets, arms = named("datasets"), named("arms")
        return cls(name, layer(rest, "study"), grid, datasets, arms)

    def check(self) -> None:
        """What is in the wrong table. The values are checked run by run."""
        single = {"the top level": self.shared}
        single |= {f"[datasets.{name}]": table for name, table in self.datasets.items()}
        varied = {"[grid]": self.grid} | {f"[arms.{n}]": table for n, table in self.arms.items()}
        for place, table in (single | varied).items():
            for key, value in table.items():
                if place in single and key not in SEED_KEYS and is_sweep(key, value):
                    raise InputError(f"{key} is a list at {place}. To vary it, put it in [grid].")
                if place in varied and value == []:
                    raise InputError(f"{key} in {place} has no values.")
                if table is self.shared or (
                    place in single and key in ("study.target", "study.needs")
                ):
                    continue
                if key == "seed":
                    raise InputError(f"seed cannot be set in {place}. Use study.seeds.")
                if key.startswith("study."):
                    raise InputError(f"{key} cannot be set in {place}. It belongs in [study].")
        for name in self.grid.get("dataset", []):
            pick(str(name), self.datasets, "datasets")


def pick(name: str, known: Mapping[str, Settings], title: str) -> Settings:
    if name not in known:
        hint = f"It has: {', '.join(known)}." if known else f"It has no [{title}.NAME] tables."
        raise InputError(f"{name!r} is not among the study's {title}. {hint}")
    return known[name]


def under(table: str, settings: Settings) -> Settings:
    prefix = f"{table}."
    given = {key: value for key, value in settings.items() if value is not None}
    return {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}


def is_sweep(key: str, value: Any) -> bool:
    if not isinstance(value, list):
        return False
    if key in LIST_KEYS:
        return any(isinstance(item, list) for item in value)
    return not any(isinstance(item, Mapping) for item in value)


def values_of(key: str, value: Any) -> list[Any]:
    return list(value) if is_sweep(key, value) else [value]


def anchor(key: str, value: Any, folder: Path, sources: Path) -> Any:
    if is_sweep(key, value):
        return [anchor(key, item, folder, sources) for item in value]
    if key not in ("prepare.source", "prepare.images", "prepare.like") or not (
        value and isinstance(value, str)
    ):
        return anchor_paths({key: value}, folder)[key]
    if value not in NAMES:
        return str((sources / Path(value).expanduser()).resolve())
    # As in `fedpace prepare`, a folder with something in it wins over a source of its name.
    folders = (path for path in (sources / value, Path(value)) if path.is_dir() and entries(path))
    return next((str(path.resolve()) for path in folders), value)
