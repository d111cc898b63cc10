"""The settings and circumstances of a study's runs, without saying anything twice."""

import json
from collections.abc import Iterable
from typing import Any

from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.config.settings import Settings
from fedpace.report.analysis import Analysis, Scenario
from fedpace.report.trial import Trial
from fedpace.studies.labels import text


def shared(analysis: Analysis) -> dict[str, str]:
    """What every run has in common, with the machines that they ran on."""
    records = [trial.record for trial in analysis.trials if trial.record]
    facts = {
        "seeds": (str(trial.entry.seed) for trial in analysis.trials),
        "runtime": (record.runtime.on for record in records),
        "cpu": (record.cpu for record in records),
        "versions": (", ".join(map(" ".join, record.versions.items())) for record in records),
    }
    found = {name: "; ".join(dict.fromkeys(values)) for name, values in facts.items()}
    return _shown(_common(analysis, analysis.trials)) | {k: v for k, v in found.items() if v}


def particular(analysis: Analysis, scenario: Scenario) -> dict[str, dict[str, str]]:
    """What sets the scenario apart from the study, and each arm from the scenario."""
    everywhere, here = _common(analysis, analysis.trials), _common(analysis, scenario.trials)
    groups = {"every arm": _shown(here, everywhere)}
    for arm in scenario.arms:
        groups[arm.title] = _shown(_common(analysis, arm.chosen.trials), here)
    return {title: values for title, values in groups.items() if values}


def _common(analysis: Analysis, trials: Iterable[Trial]) -> Settings:
    first, *rest = [_of(analysis, trial) for trial in trials if trial.record] or [{}]
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in rest)}


def _of(analysis: Analysis, trial: Trial) -> Settings:
    assert trial.record
    prepared = analysis.study.prepared.get(trial.entry.data or "", {})
    found = trial.settings | {f"prepare.{key}": value for key, value in prepared.items()}
    if data := trial.record.dataset:
        found["model.name"] = found["model.name"] or data.default_model
        found["eval.metric"] = trial.metric.name
        task = "regression" if data.task == "regression" else f"{data.classes:,} classes"
        found["dataset"] = (
            f"{data.users:,} users, {task}, {data.train_samples:,} train and "
            f"{data.test_samples:,} test samples"
        )
    if spent := trial.record and trial.record.privacy:
        found["privacy.sampling"] = spent.sampling
    return found | {"seed": None} | ({"rounds": None} if found["rounds"] == ROUND_LIMIT else {})


def _shown(settings: Settings, known: Settings | None = None) -> dict[str, str]:
    new = {k: v for k, v in settings.items() if v not in (None, []) and k not in (known or {})}
    return {key: _text(value) for key, value in new.items()}


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else text(value)
