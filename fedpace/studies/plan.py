"""Turning a design into checked run configs, each with its existing or future folder."""

from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from fedpace.common.config import Config
from fedpace.common.config.settings import Settings
from fedpace.common.data import dataset
from fedpace.common.errors import InputError, suggest
from fedpace.common.protocol.messages import NUMERICS_VERSION
from fedpace.common.tasks.metrics import out_of_range
from fedpace.data_prep.options import PrepareOptions
from fedpace.runs.starts import InitialWeights
from fedpace.server.run.resuming import why_not_further
from fedpace.server.storage import run_record
from fedpace.server.storage.run_record import RunRecord
from fedpace.studies import overrides
from fedpace.studies.analysis import Analysis, Arm
from fedpace.studies.design import Design, Options, subtable
from fedpace.studies.identity import Alias, Digests, changed_settings, equivalent_configs
from fedpace.studies.labels import label, slug
from fedpace.studies.points import Axes, Point, points
from fedpace.studies.record import Entry, StudyRecord
from fedpace.studies.trial import Trial
from fedpace.studies.widening import MOST_ADDED, can_widen, next_values

DATA = "data"
ENDED = "complete", "diverged"
Best = dict[tuple[str, str], str | None]
"""The label of the chosen value for each tuned scenario and arm, or None until it is chosen."""


@dataclass(frozen=True)
class Preparation:
    """The source and options from which a study prepares a dataset."""

    source: str
    options: PrepareOptions


class Plan:
    """The runs that a call of a study asks for, and its record. Making one writes nothing."""

    def __init__(
        self, design: Design, changes: Settings, folder: Path, starts: InitialWeights
    ) -> None:
        self.folder, self.starts = folder, starts
        self.shorter: dict[str, str] = {}
        """For a run that has no folder yet, an equal run with fewer rounds that it can extend."""
        self.configs: dict[str, Config] = {}
        """The runs that this call asks for, in order, by folder name."""
        self.preparations: dict[str, Preparation] = {}
        """The datasets that they train on, by their names under data/."""
        self._digests = Digests(folder)
        self._folders = _by_digest(folder)
        self._records = _read_records(folder, self._folders)
        self._lengths = sorted({run.config.rounds for run in self._records.values()}, reverse=True)
        self._aliases = dict.fromkeys(Alias.of(run.config) for run in self._records.values())
        self._data_folders = _by_digest(folder / DATA)

        chosen, self.left_out = overrides.apply(design, changes).without_missing_data()
        whole = overrides.apply(design, changes, narrow=False)
        self.left_out += overrides.target_warnings(design, changes)
        self._options, self._name = Options.of(chosen.shared), design.name
        # Each pass adds the values past the edges on which finished runs have chosen.
        added: dict[tuple[str, str], Axes] = {}
        while self._widen(self._lay_out(points(chosen, added), points(whole, added)), added):
            pass

    def _lay_out(self, requested: list[Point], everything: list[Point]) -> list[Point]:
        """Give the points their runs, and return those that a sweep chooses among."""
        swept = _swept(requested)
        _check_sweeps(swept)
        _check_metrics(requested)
        self.configs, self.shorter, self._everything = {}, {}, everything
        self._entries: dict[object, Entry | None] = {p.key: None for p in [*everything, *requested]}
        best = self._tune(requested, everything)
        self.awaiting = len({(p.group, p.seed) for p in requested if _awaits(p, best)})
        """The number of runs that wait for tuning to choose their swept value."""
        self._add(_reported(requested, best), _reported(everything, best))
        self.record = self._record()
        self.swept = {entry.folder for p in swept if (entry := self._entries[p.key])}
        """The folders of the runs that a sweep chooses among."""
        return [point for point in swept if point.is_tuning or not self._options.tuning_seeds]

    def _widen(self, swept: list[Point], added: dict[tuple[str, str], Axes]) -> bool:
        """Add to `added`, and return whether there was anything to add."""
        widenable = (p for p in swept if any(can_widen(key, p.settings) for key in p.sweep))
        by_choice = {p.key[:3]: p for p in widenable} if self._options.widen else {}
        self.may_widen = bool(by_choice)
        """Whether a sweep may get further values once its runs have ended."""
        is_tuning = bool(self._options.tuning_seeds)
        runs = [run for run in self.record.runs if run.is_tuning == is_tuning]
        if not (by_choice and self._records):
            return False
        study, before = self.record.model_copy(update={"runs": runs}), deepcopy(added)
        for scenario, arm in _tuned_arms(self.folder, study):
            if point := by_choice.get((scenario, arm.name, label(arm.chosen.sweep))):
                for key, value in next_values(arm, point):
                    values = added.setdefault(point.group, {}).setdefault(key, [])
                    values += [value] * (len(values) < MOST_ADDED and value not in values)
        return added != before

    def status(self, name: str) -> str:
        """Return the status of the run in that folder, or "missing"."""
        path = self.folder / name
        return RunRecord.read(path).status if (path / run_record.FILE_NAME).exists() else "missing"

    def unfinished(self) -> list[str]:
        """Return the folder names of the runs that are neither complete nor diverged."""
        return [name for name in self.configs if self.status(name) not in ENDED]

    def _tune(self, requested: list[Point], everything: list[Point]) -> Best:
        """Add the tuning runs, and return the values that they have chosen so far."""
        asked = {point.group for point in requested}
        others = [point for point in everything if point.is_tuning and point.group not in asked]
        self._add(to_run := [point for point in requested if point.is_tuning], others)
        arms = _tuned_arms(self.folder, self._record()) if any(self._entries.values()) else []
        found = {(scenario, arm.name): label(arm.chosen.sweep) for scenario, arm in arms}
        return {point.group: found.get(point.group) for point in to_run + others}

    def _add(self, to_run: list[Point], to_show: list[Point]) -> None:
        for point in to_run:
            entry, config = self._resolve(point)
            self._entries[point.key] = entry
            self.configs.setdefault(entry.folder, config)
            if shorter := self._shorter_run(entry, config):
                self.shorter[entry.folder] = shorter
        # Overrides narrow what runs now, but the file's other finished runs stay in the report.
        for point in to_show if self._folders.keys() - {_digest(n) for n in self.configs} else []:
            with suppress(InputError):
                entry, _ = self._resolve(point)
                if not self._entries[point.key] and self.status(entry.folder) in ENDED:
                    self._entries[point.key] = entry

    def _record(self) -> StudyRecord:
        options, runs = self._options, list(filter(None, self._entries.values()))
        return StudyRecord(
            title=options.title or self._name,
            last=options.last,
            final_part_only="last" not in options.model_fields_set,
            baseline=_baseline(options.baseline, runs, self._everything),
            prepared={run.data: self._describe(run.data) for run in runs if run.data},
            runs=runs,
        )

    def _resolve(self, point: Point) -> tuple[Entry, Config]:
        settings = point.settings
        config = point.config()
        if data := self._prepared(settings):
            config = config.with_values(data={"path": str((self.folder / DATA / data).resolve())})
        alias, (digest, config) = Alias.of(config), self._equivalent_run(config, data)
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
            own_settings={} if alias == Alias.of(config) else alias.settings(),
        )
        return entry, config

    def _equivalent_run(self, config: Config, data: str | None) -> tuple[str, Config]:
        """Return the digest and config of an equivalent run, if there is one, or else its own."""
        self._aliases.setdefault(Alias.of(config))
        direct = self._identity(config, data)
        for other in [] if direct in self._folders else equivalent_configs(config, self._aliases):
            if (digest := self._identity(other, data)) in self._folders:
                return digest, other
        return direct, config

    def _identity(self, config: Config, data: str | None) -> str:
        relevant = changed_settings(config) | {"arithmetic": NUMERICS_VERSION}
        if data:
            del relevant["data.path"]
            relevant["prepare"] = _digest(data)
        digest = self._digests.of(relevant)
        # A model function may load weights from a file that no setting names.
        if (run := self._records.get(digest)) and (start := self.starts.other_than(run, config)):
            return self._digests.of(relevant | {"initial weights": start})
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
        """Return the folder name of the dataset that the settings ask to prepare, if any."""
        if not (given := subtable("prepare", settings)):
            return None
        source = given.pop("source", None)
        options = PrepareOptions.model_validate(given)
        if not (source and isinstance(source, str)):
            raise InputError("The study has no data to prepare. Give prepare.source=PATH.")
        if settings.get("data.path"):
            raise InputError("data.path and prepare.source both name the data. Keep one.")
        relevant = options.model_dump(mode="json", exclude={"mirror"}) | {"source": source}
        # The rules for preparing a dataset change with its format.
        relevant["format"] = dataset.FORMAT
        digest = self._digests.of({f"prepare.{key}": value for key, value in relevant.items()})
        words = slug(Path(source).name, 40) or DATA
        name = self._data_folders.setdefault(digest, f"{words}-{digest}")
        self.preparations[name] = Preparation(source, options)
        return name

    def _describe(self, name: str) -> Settings:
        preparation = self.preparations[name]
        return {"source": preparation.source} | preparation.options.model_dump(mode="json")


def _tuned_arms(folder: Path, tuning: StudyRecord) -> list[tuple[str, Arm]]:
    """Return the arms of the scenarios whose runs have all ended, with those scenarios' titles."""
    return [
        (scenario.title, arm)
        for scenario in Analysis(folder, tuning, Trial.read_all(folder, tuning), False).scenarios
        if all(trial.status in ENDED for trial in scenario.trials)
        for arm in scenario.arms
    ]


def _awaits(point: Point, best: Best) -> bool:
    return not point.is_tuning and best.get(point.group, "") is None


def _reported(among: list[Point], best: Best) -> list[Point]:
    untuned = ((point, label(point.sweep)) for point in among if not point.is_tuning)
    return [point for point, sweep in untuned if best.get(point.group, sweep) == sweep]


def _digest(name: str) -> str:
    return name.rpartition("-")[2]


def _by_digest(folder: Path) -> dict[str, str]:
    """Return the subfolders by digest, since the rest of a name changes with the grid."""
    return {_digest(path.name): path.name for path in sorted(folder.glob("*-*")) if path.is_dir()}


def _read_records(folder: Path, names: dict[str, str]) -> dict[str, RunRecord]:
    found = {}
    for digest, name in names.items():
        with suppress(InputError):
            found[digest] = RunRecord.read(folder / name)
    return found


def _swept(requested: list[Point]) -> list[Point]:
    counts = Counter((point.group, point.seed) for point in requested)
    return [point for point in requested if counts[point.group, point.seed] > 1]


def _check_sweeps(swept: list[Point]) -> None:
    for point in swept:
        if not point.config().eval.validation:
            raise InputError(
                f"The arm {point.arm} sweeps {', '.join(point.sweep)}, and the best value is "
                "chosen on validation data. Set eval.validation, such as 0.1."
            )


def _check_metrics(requested: list[Point]) -> None:
    metrics: dict[str, object] = {}
    for point in requested:
        metric = point.settings.get("eval.metric") or None
        if metrics.setdefault(label(point.scenario), metric) != metric:
            raise InputError(
                "The arms differ in eval.metric, but must be compared by one score. Set it once, "
                "outside the arms."
            )
        target = Options.of(point.settings).target
        if target and (cause := out_of_range("study.target", target, point.config().eval.metric)):
            raise InputError(cause)


def _baseline(name: str | None, runs: list[Entry], everything: list[Point]) -> str:
    present = dict.fromkeys(run.arm for run in runs)
    # Tuning runs come first, and the first arm may have none.
    known = list(
        dict.fromkeys([*(point.arm for point in everything if not point.is_tuning), *present])
    )
    arms = [arm for arm in known if arm in present]
    if name is None:
        return arms[0]
    matching = [name] if name in known else [arm for arm in known if arm.startswith(f"{name}, ")]
    if not matching:
        raise InputError(
            f"study.baseline = {name!r} is not an arm of the study. {suggest(name, known)}"
        )
    return next((arm for arm in matching if arm in arms), arms[0])
