"""A study's runs, grouped into scenarios, arms and swept values, and compared across seeds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Self, TypeVar

from fedpace.common.config.settings import Settings
from fedpace.common.errors import InputError
from fedpace.common.plugins import short_name
from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.server.storage import run_record
from fedpace.server.storage.run_record import RunRecord
from fedpace.studies import record as study_record
from fedpace.studies.intervals import Estimate, estimate
from fedpace.studies.labels import Choices, label
from fedpace.studies.measures import TO_TARGET
from fedpace.studies.record import Entry, StudyRecord
from fedpace.studies.trial import ComparisonBasis, Trial, comparison_basis

T = TypeVar("T")


@dataclass
class Variant:
    """An arm at one value of its sweep, with its runs at all seeds."""

    trials: list[Trial]
    included: list[Trial]
    """The runs that its means include."""

    @property
    def sweep(self) -> Choices:
        """The swept keys and their values."""
        return self.trials[0].entry.sweep

    @property
    def settings(self) -> Settings:
        """The config of its first run, by dotted key."""
        return next((trial.settings for trial in self.trials if trial.record), {})

    @property
    def noise(self) -> str | None:
        """`seeded` or `secret` if it is differentially private, otherwise None."""
        return self.settings["privacy.noise"] if self.settings.get("privacy.clip") else None

    @property
    def relation(self) -> str | None:
        """The neighbouring relation that its epsilon is for, if it has one."""
        records = (trial.record.privacy for trial in self.trials if trial.record)
        return next((record.relation for record in records if record), None)

    @property
    def statuses(self) -> Counter[str]:
        """The number of its runs with each status."""
        return Counter(trial.status for trial in self.trials)

    @property
    def diverged(self) -> int:
        """The number of its runs that diverged."""
        return self.statuses["diverged"]

    @property
    def reached(self) -> int:
        """The number of its runs that reached the target."""
        return sum(trial.measures.get("rounds_to_target") is not None for trial in self.included)

    def values(self, measure: str) -> dict[int, float]:
        """Return a measure by seed, or nothing if a seed lacks it, which would bias the mean."""
        found = {trial.entry.seed: trial.measures.get(measure) for trial in self.included}
        known = {seed: value for seed, value in found.items() if value is not None}
        partial = len(known) < len(found) or (measure in TO_TARGET and self.diverged)
        return {} if partial else known

    @property
    def metric(self) -> Metric:
        """The metric that its runs are scored by."""
        return metric_of(self.trials)

    def minus(
        self, other: "Variant", measure: str, comparisons: int, seeds: Set[int] | None = None
    ) -> Estimate | None:
        """Return the paired difference in a measure, at the shared seeds or those of `seeds`."""
        ours, theirs = self.values(measure), other.values(measure)
        shared = [seed for seed in ours if seed in theirs and (seeds is None or seed in seeds)]
        steps = (trial.resolutions.get(measure, 0) for trial in self.included + other.included)
        gaps = [ours[seed] - theirs[seed] for seed in shared]
        shares = (m.name for m in (ACCURACY, self.metric) if m.is_share)
        is_share = any(name in measure for name in shares) or measure.endswith("_share")
        is_share |= measure == "worst_tenth" and self.metric.is_share
        return estimate(gaps, comparisons, max(steps, default=0), 1 if is_share else math.inf)

    def mean(self, measure: str) -> float | None:
        """Return a measure's mean over the seeds."""
        if not (values := self.values(measure).values()):
            return None
        # A privacy guarantee is only as good as its worst case.
        return max(values) if measure.startswith(("epsilon", "delta")) else fmean(values)


@dataclass
class Arm:
    """One of the configurations that a scenario compares, with a variant for each swept value."""

    name: str
    variants: list[Variant]
    index: int | None
    """Its position among all the study's arms, or None if it is the baseline of others."""

    @cached_property
    def ranking(self) -> list[Variant]:
        """Its variants, best first: by fewest divergences, then by mean validation score."""
        metric = metric_of(trial for variant in self.variants for trial in variant.trials)
        measure = metric.validation
        seeds = [set(v.values(measure)) for v in self.variants if v.included and not v.diverged]
        shared = set.intersection(*seeds) if seeds else set()

        def merit(variant: Variant) -> tuple[bool, int, float]:
            score = variant.values(measure)
            values = [score[seed] for seed in score if seed in shared] or list(score.values())
            mean = metric.merit(fmean(values)) if values else -math.inf
            return bool(variant.included), -variant.diverged, mean

        return sorted(self.variants, key=merit, reverse=True)

    @property
    def chosen(self) -> Variant:
        """Its best variant, which is the one that is reported."""
        return self.ranking[0]

    def __str__(self) -> str:
        """Return its name for a sentence, in quotes if it is made of settings."""
        return f'"{self.name}"' if {"=", ","} & set(self.name) else self.name

    @property
    def baseline_kind(self) -> str | None:
        """`local` or `central` for an arm that is not federated, otherwise None."""
        return next((trial.baseline_kind for trial in self.chosen.trials if trial.record), None)

    @property
    def has_personal_models(self) -> bool:
        """Whether each user is scored with a personal model."""
        return any(trial.has_personal_models for trial in self.chosen.trials)

    @property
    def title(self) -> str:
        """Its name, with the swept value that was chosen."""
        was_chosen = self.chosen.sweep and self.chosen.included
        return f"{self.name} ({label(self.chosen.sweep)})" if was_chosen else self.name

    @property
    def score(self) -> float | None:
        """Its mean test score."""
        return self.chosen.mean(self.chosen.metric.test)

    @property
    def merit(self) -> float:
        """Its score as a sort key, by which higher is always better."""
        return -math.inf if self.score is None else self.chosen.metric.merit(self.score)


@dataclass
class Scenario:
    """One combination of the grid's values, within which arms are compared with a baseline."""

    choices: Choices
    arms: list[Arm]
    baseline: Arm
    basis: ComparisonBasis | None
    """None if the arms are compared round for round."""
    tuning: "Scenario | None" = None
    """The runs at the tuning seeds, which chose its arms' swept values."""

    @property
    def costs(self) -> list[str]:
        """The costs by which its arms can be compared, the most informative last."""
        return ["trips" if self.basis else "rounds", *["fleet_seconds"] * self.has("fleet_seconds")]

    @property
    def title(self) -> str:
        """Its grid values as a label."""
        return label(self.choices)

    @property
    def trials(self) -> list[Trial]:
        """All its runs."""
        return [trial for arm in self.arms for variant in arm.variants for trial in variant.trials]

    @property
    def target(self) -> float | None:
        """The score whose cost is reported."""
        return self.trials[0].entry.target

    @property
    def metric(self) -> Metric:
        """The metric that its arms are compared by."""
        return metric_of(self.trials)

    @property
    def trivial_score(self) -> float | None:
        """The score of always predicting the most common class, or the mean label."""
        means = (arm.chosen.mean("guess") for arm in (self.baseline, *self.other_arms))
        return next((mean for mean in means if mean is not None), None)

    @property
    def other_arms(self) -> list[Arm]:
        """All arms but the baseline."""
        return [arm for arm in self.arms if arm is not self.baseline]

    def has(self, measure: str) -> bool:
        """Return whether any arm has the measure."""
        return any(arm.chosen.values(measure) for arm in self.arms)

    def difference(self, arm: Arm, measure: str | None = None) -> Estimate | None:
        """Return the arm minus the baseline in a measure, by default the test score."""
        if arm is self.baseline:
            return None
        return arm.chosen.minus(
            self.baseline.chosen, measure or self.metric.test, len(self.other_arms)
        )


@dataclass
class Analysis:
    """The runs of a study, grouped into scenarios. A single run is a study of one."""

    folder: Path
    study: StudyRecord
    trials: list[Trial]
    is_run: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder of a study or of a run."""
        if (folder / study_record.FILE_NAME).exists():
            study = StudyRecord.read(folder)
            return cls(folder, study, Trial.read_all(folder, study), is_run=False)
        if not (folder / run_record.FILE_NAME).exists():
            raise InputError(
                f"{folder} is neither a run's folder nor a study's: it has no run.json or "
                "study.json. Give the folder that `fedpace run` or `fedpace study` wrote."
            )
        config = RunRecord.read(folder).config
        arm = short_name(config.algorithm.name)
        entry = Entry(folder=".", arm=arm, seed=config.seed, target=config.stop.target)
        # last=1 gives the final model's score, which is what `fedpace run` prints.
        study = StudyRecord(title=folder.resolve().name, last=1, baseline=arm, runs=[entry])
        return cls(folder, study, [Trial.read(entry, folder, study)], is_run=True)

    def __post_init__(self) -> None:
        self.scenarios: list[Scenario] = []
        tuning = [trial for trial in self.trials if trial.entry.is_tuning]
        self.tuning = None
        if 0 < len(tuning) < len(self.trials):
            self.tuning = Analysis(self.folder, self.study, tuning, is_run=False)
            self.trials = [trial for trial in self.trials if not trial.entry.is_tuning]
        tuned = {each.title: each for each in self.tuning.scenarios} if self.tuning else {}
        # From all the study's runs, so that an arm has one index in every scenario and in tuning.
        names = dict.fromkeys(e.arm for e in sorted(self.study.runs, key=lambda e: e.is_tuning))
        others = [name for name in names if name != self.study.baseline] or list(names)
        indices = {name: index for index, name in enumerate(others)}
        for title, trials in grouped(self.trials, lambda t: label(t.entry.scenario)).items():
            members = grouped(trials, lambda trial: trial.entry.arm)
            arms = {n: Arm(n, self._variants(runs), indices.get(n)) for n, runs in members.items()}
            baseline = arms.get(self.study.baseline) or arms[trials[0].entry.arm]
            if basis := None if self.is_run else comparison_basis(trials, self.study.last):
                for trial in trials:
                    trial.measure_at(basis)
            choices = trials[0].entry.scenario
            self.scenarios.append(
                Scenario(choices, list(arms.values()), baseline, basis, tuned.get(title))
            )

    @property
    def records(self) -> list[RunRecord]:
        """The records of the runs that have started."""
        return [trial.record for trial in self.trials if trial.record]

    @property
    def warnings(self) -> Counter[str]:
        """The runs' warnings, each with the number of runs that gave it."""
        return Counter(text for record in self.records for text in record.notes)

    def _variants(self, trials: list[Trial]) -> list[Variant]:
        # A single run is compared with nothing, so it is reported even if it is unfinished.
        return [
            Variant(runs, [run for run in runs if run.status == "complete" or self.is_run])
            for runs in grouped(trials, lambda trial: label(trial.entry.sweep)).values()
        ]


def metric_of(trials: Iterable[Trial]) -> Metric:
    """Return the metric of the first run that has finished a round."""
    return next((trial.metric for trial in trials if trial.history), ACCURACY)


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """Group items by a key, in order of first appearance."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
