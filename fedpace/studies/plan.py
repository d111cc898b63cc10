"""From a design to checked runs, each with the folder that it has or will have."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, to_config
from fedpace.common.data import dataset
from fedpace.common.errors import InputError, suggest
from fedpace.common.protocol.messages import NUMERICS_VERSION
from fedpace.common.tasks.metrics import out_of_range
from fedpace.data_prep.options import PrepareOptions
from fedpace.runs.resuming import why_not_further
from fedpace.runs.starts import Starts
from fedpace.server.storage import run_record
from fedpace.server.storage.run_record import RunRecord
from fedpace.studies import overrides, tuning
from fedpace.studies.design import Design, Options, under
from fedpace.studies.identity import Digests, changed_settings
from fedpace.studies.labels import label, slug
from fedpace.studies.missing_data import without_missing
from fedpace.studies.points import Point, points
from fedpace.studies.record import FORMAT, Entry, StudyRecord
from fedpace.studies.spellings import Spelling, respelled

DATA = "data"
Place = tuple[str, str, str, int]
Best = dict[tuple[str, str], str | None]
"""For each arm that is tuned in a scenario, the value that it has chosen, if it has yet."""


@dataclass(frozen=True)
class Preparation:
    source: str
    options: PrepareOptions


class Plan:
    """Making one writes nothing."""

    def __init__(self, design: Design, changes: Settings, folder: Path, starts: Starts) -> None:
        self.folder, self.starts = folder, starts
        self.shorter: dict[str, str] = {}
        """For a run that has no folder yet, one with fewer rounds from which it can go on."""
        self.configs: dict[str, Config] = {}
        """The runs that this call asks for, in order, by their folders' names."""
        self.preparations: dict[str, Preparation] = {}
        """The datasets that they train on, by their names under data/."""
        self._digests = Digests(folder)
        self._folders = _by_digest(folder)
        self._records = _readable(folder, self._folders)
        self._lengths = sorted({run.config.rounds for run in self._records.values()}, reverse=True)
        self._spellings = dict.fromkeys(Spelling.of(run.config) for run in self._records.values())
        self._data_folders = _by_digest(folder / DATA)

        chosen, self.left_out = without_missing(overrides.apply(design, changes))
        wanted, whole = points(chosen), points(overrides.apply(design, changes, narrow=False))
        self.left_out += overrides.left_out(design, changes)
        swept = _swept(wanted)
        _check_sweeps(swept)
        _check_metrics(wanted)
        self._options, self._name, self._whole = Options.of(chosen.shared), design.name, whole
        self._entries: dict[Place, Entry | None] = dict.fromkeys(map(_place, [*whole, *wanted]))
        best = self._tune(wanted, whole)
        self.awaiting = len({(_group(p), p.seed) for p in wanted if _awaits(p, best)})
        """How many more runs there will be once the sweeps are settled."""
        self._add(_reported(wanted, best), _reported(whole, best))
        self.record = self._record()
        self.swept = {entry.folder for p in swept if (entry := self._entries[_place(p)])}
        """The runs among which validation data has to choose."""

    def status(self, name: str) -> str:
        path = self.folder / name
        return RunRecord.read(path).status if (path / run_record.FILE_NAME).exists() else "missing"

    def unfinished(self) -> list[str]:
        return [name for name in self.configs if self.status(name) not in tuning.ENDED]

    def _tune(self, wanted: list[Point], whole: list[Point]) -> Best:
        asked = set(map(_group, wanted))
        others = [point for point in whole if point.is_tuning and _group(point) not in asked]
        self._add(own := [point for point in wanted if point.is_tuning], others)
        found = tuning.choices(self.folder, self._record()) if any(self._entries.values()) else {}
        return {group: found.get(group) for group in map(_group, own + others)}

    def _add(self, to_run: list[Point], to_show: list[Point]) -> None:
        for point in to_run:
            entry, config = self._resolve(point)
            self._entries[_place(point)] = entry
            self.configs.setdefault(entry.folder, config)
            if shorter := self._shorter_run(entry, config):
                self.shorter[entry.folder] = shorter
        # Narrowing chooses what to run now. What the file's other points have done stays in view.
        for point in to_show if self._folders.keys() - {_digest(n) for n in self.configs} else []:
            with suppress(InputError):
                entry, _ = self._resolve(point)
                if not self._entries[_place(point)] and self.status(entry.folder) in tuning.ENDED:
                    self._entries[_place(point)] = entry

    def _record(self) -> StudyRecord:
        options, runs = self._options, list(filter(None, self._entries.values()))
        return StudyRecord(
            format=FORMAT if any(run.is_tuning for run in runs) else 1,
            title=options.title or self._name,
            last=options.last,
            final_part_only="last" not in options.model_fields_set,
            baseline=_baseline(options.baseline, runs, self._whole),
            prepared={run.data: self._describe(run.data) for run in runs if run.data},
            runs=runs,
        )

    def _resolve(self, point: Point) -> tuple[Entry, Config]:
        settings = point.settings
        config = config_of(point)
        if data := self._prepared(settings):
            config = config.with_values(data={"path": str((self.folder / DATA / data).resolve())})
        spelling, (digest, config) = Spelling.of(config), self._equal_run(config, data)
        scenario = {key.rpartition(".")[2]: value for key, value in point.scenario.items()}
        words = slug(f"{label(scenario)} {point.arm} {label(point.sweep)}") or "run"
        entry = Entry(
            folder=self._folders.setdefault(digest, f"{words}-seed{point.seed}-{digest}"),
            scenario=point.scenario,
            arm=point.arm,
            arm_choices=point.arm_choices,
            sweep=point.sweep,
            seed=point.seed,
            is_tuning=point.is_tuning,
            target=Options.of(settings).target or config.stop.target,
            data=data,
            own_settings={} if spelling == Spelling.of(config) else spelling.settings(),
        )
        return entry, config

    def _equal_run(self, config: Config, data: str | None) -> tuple[str, Config]:
        """One that is there or planned already, or else its own. Equal arms so run once."""
        self._spellings.setdefault(Spelling.of(config))
        own = self._identity(config, data)
        for other in [] if own in self._folders else respelled(config, self._spellings):
            if (digest := self._identity(other, data)) in self._folders:
                return digest, other
        return own, config

    def _identity(self, config: Config, data: str | None) -> str:
        deciding = changed_settings(config) | {"arithmetic": NUMERICS_VERSION}
        if data:
            del deciding["data.path"]
            deciding["prepare"] = _digest(data)
        digest = self._digests.of(deciding)
        # What a model's function loads is in no setting.
        if (run := self._records.get(digest)) and (start := self.starts.other_than(run, config)):
            return self._digests.of(deciding | {"initial weights": start})
        return digest

    def _shorter_run(self, entry: Entry, config: Config) -> str | None:
        if (self.folder / entry.folder).exists():
            return None
        for rounds in (rounds for rounds in self._lengths if rounds < config.rounds):
            digest = self._identity(config.model_copy(update={"rounds": rounds}), entry.data)
            if (run := self._records.get(digest)) and not why_not_further(run, config):
                return self._folders[digest]
        return None

    def _prepared(self, settings: Settings) -> str | None:
        if not (given := under("prepare", settings)):
            return None
        source = given.pop("source", None)
        options = PrepareOptions.model_validate(given)
        if not (source and isinstance(source, str)):
            raise InputError("The study has no data to prepare. Give prepare.source=PATH.")
        if settings.get("data.path"):
            raise InputError("data.path and prepare.source both name the data. Keep one.")
        deciding = options.model_dump(mode="json", exclude={"mirror"}) | {"source": source}
        # Each format of dataset has come with other rules for preparing one.
        deciding["format"] = dataset.FORMAT
        digest = self._digests.of({f"prepare.{key}": value for key, value in deciding.items()})
        words = slug(Path(source).name, 40) or DATA
        name = self._data_folders.setdefault(digest, f"{words}-{digest}")
        self.preparations[name] = Preparation(source, options)
        return name

    def _describe(self, name: str) -> Settings:
        preparation = self.preparations[name]
        return {"source": preparation.source} | preparation.options.model_dump(mode="json")


def config_of(point: Point) -> Config:
    ours = ("study.", "prepare.")
    return to_config({k: v for k, v in point.settings.items() if not k.startswith(ours)})


def _group(point: Point) -> tuple[str, str]:
    return label(point.scenario), point.arm


def _awaits(point: Point, best: Best) -> bool:
    return not point.is_tuning and best.get(_group(point), "") is None


def _reported(among: list[Point], best: Best) -> list[Point]:
    untuned = ((point, label(point.sweep)) for point in among if not point.is_tuning)
    return [point for point, sweep in untuned if best.get(_group(point), sweep) == sweep]


def _place(point: Point) -> Place:
    return label(point.scenario), point.arm, label(point.sweep), point.seed


def _digest(name: str) -> str:
    return name.rpartition("-")[2]


def _by_digest(folder: Path) -> dict[str, str]:
    """The readable part of a name changes with the grid, so only the digest is looked up."""
    return {_digest(path.name): path.name for path in sorted(folder.glob("*-*")) if path.is_dir()}


def _readable(folder: Path, names: dict[str, str]) -> dict[str, RunRecord]:
    found = {}
    for digest, name in names.items():
        with suppress(InputError):
            found[digest] = RunRecord.read(folder / name)
    return found


def _swept(wanted: list[Point]) -> list[Point]:
    tries = Counter((_group(point), point.seed) for point in wanted)
    return [point for point in wanted if tries[_group(point), point.seed] > 1]


def _check_sweeps(swept: list[Point]) -> None:
    for point in swept:
        if not config_of(point).eval.validation:
            raise InputError(
                f"The arm {point.arm} sweeps {', '.join(point.sweep)}, and the best value is "
                "chosen on validation data. Set eval.validation, such as 0.1."
            )


def _check_metrics(wanted: list[Point]) -> None:
    metrics: dict[str, object] = {}
    for point in wanted:
        metric = point.settings.get("eval.metric") or None
        if metrics.setdefault(label(point.scenario), metric) != metric:
            raise InputError(
                "Arms are compared by one score, so they cannot differ in eval.metric."
            )
        target = Options.of(point.settings).target
        if target and (cause := out_of_range("study.target", target, config_of(point).eval.metric)):
            raise InputError(cause)


def _baseline(name: str | None, runs: list[Entry], whole: list[Point]) -> str:
    present = dict.fromkeys(run.arm for run in runs)
    # Tuning runs come first, and the first arm may have none.
    known = list(dict.fromkeys([*(point.arm for point in whole if not point.is_tuning), *present]))
    arms = [arm for arm in known if arm in present]
    if name is None:
        return arms[0]
    fitting = [name] if name in known else [arm for arm in known if arm.startswith(f"{name}, ")]
    if not fitting:
        raise InputError(f"study.baseline = {name!r} is no arm. {suggest(name, known)}")
    return next((arm for arm in fitting if arm in arms), arms[0])
