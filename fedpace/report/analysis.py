"""A study's runs, grouped into scenarios, arms and swept values, and compared across seeds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Self, TypeVar

from fedpace.common.config.settings import Settings
from fedpace.common.errors import InputError
from fedpace.common.plugins import short_name
from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.report.basis import ComparisonBasis, footing_of, level
from fedpace.report.intervals import Estimate, estimate
from fedpace.report.measures import TO_TARGET
from fedpace.report.trial import Trial
from fedpace.server.storage import run_record
from fedpace.server.storage.run_record import RunRecord
from fedpace.studies import record as study_record
from fedpace.studies.labels import Choices, label
from fedpace.studies.record import Entry, StudyRecord

T = TypeVar("T")


@dataclass
class Variant:
    """One arm at one value of its sweep, over the seeds."""

    trials: list[Trial]
    counted: list[Trial]
    """The runs that its numbers come from."""

    @property
    def sweep(self) -> Choices:
        return self.trials[0].entry.sweep

    @property
    def settings(self) -> Settings:
        return next((trial.settings for trial in self.trials if trial.record), {})

    @property
    def noise(self) -> str | None:
        """Seeded or secret, if it is private."""
        return self.settings["privacy.noise"] if self.settings.get("privacy.clip") else None

    @property
    def statuses(self) -> Counter[str]:
        return Counter(trial.status for trial in self.trials)

    @property
    def diverged(self) -> int:
        return self.statuses["diverged"]

    @property
    def reached(self) -> int:
        return sum(trial.measures.get("rounds_to_target") is not None for trial in self.counted)

    def values(self, measure: str) -> dict[int, float]:
        """By seed. Empty if any seed lacks it, since a mean of the lucky ones would flatter."""
        found = {trial.entry.seed: trial.measures.get(measure) for trial in self.counted}
        known = {seed: value for seed, value in found.items() if value is not None}
        partial = len(known) < len(found) or (measure in TO_TARGET and self.diverged)
        return {} if partial else known

    @property
    def metric(self) -> Metric:
        return metric_of(self.trials)

    def minus(
        self, other: "Variant", measure: str, comparisons: int, seeds: Set[int] | None = None
    ) -> Estimate | None:
        """Paired, at the seeds that both have, or at some of them."""
        ours, theirs = self.values(measure), other.values(measure)
        shared = [seed for seed in ours if seed in theirs and (seeds is None or seed in seeds)]
        steps = (trial.resolutions.get(measure, 0) for trial in self.counted + other.counted)
        gaps = [ours[seed] - theirs[seed] for seed in shared]
        found = estimate(gaps, comparisons, max(steps, default=0))
        shares = (m.name for m in (ACCURACY, self.metric) if m.is_share)
        is_share = any(name in measure for name in shares) or measure.endswith("_share")
        is_share |= measure == "worst_tenth" and self.metric.is_share
        return replace(found, bound=1) if found and is_share else found

    def mean(self, measure: str) -> float | None:
        if not (values := self.values(measure).values()):
            return None
        # A guarantee is only as good as its worst case.
        return max(values) if measure.startswith(("epsilon", "delta")) else fmean(values)


@dataclass
class Arm:
    name: str
    variants: list[Variant]

    @cached_property
    def ranking(self) -> list[Variant]:
        """Best first: by fewest divergences, then by the validation score at the shared seeds."""
        metric = metric_of(trial for variant in self.variants for trial in variant.trials)
        measure = metric.validation
        seeds = [set(v.values(measure)) for v in self.variants if v.counted and not v.diverged]
        shared = set.intersection(*seeds) if seeds else set()

        def merit(variant: Variant) -> tuple[bool, int, float]:
            score = variant.values(measure)
            values = [score[seed] for seed in score if seed in shared] or list(score.values())
            mean = metric.merit(fmean(values)) if values else -math.inf
            return bool(variant.counted), -variant.diverged, mean

        return sorted(self.variants, key=merit, reverse=True)

    @property
    def chosen(self) -> Variant:
        return self.ranking[0]

    def __str__(self) -> str:
        """For a sentence, where a name made of settings needs quotes to stand out."""
        return f'"{self.name}"' if {"=", ","} & set(self.name) else self.name

    @property
    def baseline(self) -> str | None:
        """`local` or `central`, if it federates nothing."""
        return next((trial.baseline for trial in self.chosen.trials if trial.record), None)

    @property
    def has_personal_models(self) -> bool:
        return any(trial.has_personal_models for trial in self.chosen.trials)

    @property
    def title(self) -> str:
        chose = self.chosen.sweep and self.chosen.counted
        return f"{self.name} ({label(self.chosen.sweep)})" if chose else self.name

    @property
    def score(self) -> float | None:
        return self.chosen.mean(self.chosen.metric.test)

    @property
    def merit(self) -> float:
        return -math.inf if self.score is None else self.chosen.metric.merit(self.score)


@dataclass
class Scenario:
    choices: Choices
    arms: list[Arm]
    baseline: Arm
    footing: ComparisonBasis | None
    """Unless the arms can be compared round for round."""
    tuning: "Scenario | None" = None
    """The runs at other seeds that chose its arms' values."""

    @property
    def costs(self) -> list[str]:
        """Those by which its arms can be compared, the one that says most last."""
        counted = "trips" if self.footing else "rounds"
        return [counted, *["fleet_seconds"] * self.has("fleet_seconds")]

    @property
    def title(self) -> str:
        return label(self.choices)

    @property
    def trials(self) -> list[Trial]:
        return [trial for arm in self.arms for variant in arm.variants for trial in variant.trials]

    @property
    def target(self) -> float | None:
        return self.trials[0].entry.target

    @property
    def metric(self) -> Metric:
        return metric_of(self.trials)

    @property
    def guess(self) -> float | None:
        means = (arm.chosen.mean("guess") for arm in (self.baseline, *self.rivals))
        return next((mean for mean in means if mean is not None), None)

    @property
    def rivals(self) -> list[Arm]:
        return [arm for arm in self.arms if arm is not self.baseline]

    def has(self, measure: str) -> bool:
        return any(arm.chosen.values(measure) for arm in self.arms)

    def difference(self, arm: Arm, measure: str | None = None) -> Estimate | None:
        """The arm minus the baseline, by default in the score."""
        if arm is self.baseline:
            return None
        return arm.chosen.minus(self.baseline.chosen, measure or self.metric.test, len(self.rivals))


@dataclass
class Analysis:
    folder: Path
    study: StudyRecord
    trials: list[Trial]
    is_run: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A study's folder, or one run's, which is then a study of one."""
        if (folder / study_record.FILE_NAME).exists():
            study = StudyRecord.read(folder)
            trials = [Trial.within(folder, entry, study) for entry in study.runs]
            return cls(folder, study, trials, is_run=False)
        if not (folder / run_record.FILE_NAME).exists():
            raise InputError(f"{folder} is neither a run's folder nor a study's.")
        config = RunRecord.read(folder).config
        arm = short_name(config.algorithm.name)
        entry = Entry(folder=".", arm=arm, seed=config.seed, target=config.stop.target)
        # The final model's own score, as `fedpace run` prints it.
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
        for title, trials in grouped(self.trials, lambda t: label(t.entry.scenario)).items():
            members = grouped(trials, lambda trial: trial.entry.arm)
            arms = {name: Arm(name, self._variants(runs)) for name, runs in members.items()}
            baseline = arms.get(self.study.baseline) or arms[trials[0].entry.arm]
            if footing := None if self.is_run else footing_of(trials, self.study.last):
                for trial in trials:
                    level(trial, footing)
            choices = trials[0].entry.scenario
            self.scenarios.append(
                Scenario(choices, list(arms.values()), baseline, footing, tuned.get(title))
            )

    @property
    def notes(self) -> Counter[str]:
        """What the runs warned of, and how many did."""
        return Counter(note for trial in self.trials if trial.record for note in trial.record.notes)

    def _variants(self, trials: list[Trial]) -> list[Variant]:
        # A run on its own is compared with nothing, so it is shown as far as it got.
        return [
            Variant(runs, [run for run in runs if run.status == "complete" or self.is_run])
            for runs in grouped(trials, lambda trial: label(trial.entry.sweep)).values()
        ]


def metric_of(trials: Iterable[Trial]) -> Metric:
    return next((trial.metric for trial in trials if trial.history), ACCURACY)


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
