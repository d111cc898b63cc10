"""A study's numbers as tidy tables: a row for each observation, a column for each variable."""

from typing import Any

from fedpace.common.tasks.metrics import ACCURACY
from fedpace.report import baselines, measures, wording
from fedpace.report.analysis import Analysis, Scenario
from fedpace.report.decomposition import decompose
from fedpace.report.intervals import Estimate
from fedpace.report.table import Table
from fedpace.report.trial import Trial
from fedpace.studies.labels import label

ESTIMATE = ("seeds", "difference", "low", "high", "clear", "seeds_to_settle")


def summary(analysis: Analysis) -> Table:
    """A row for each scenario, arm and swept value, with its means over the seeds."""
    rows = []
    for scenario in analysis.scenarios:
        for arm in scenario.arms:
            for variant in arm.variants:
                is_chosen = variant is arm.chosen
                gap = scenario.difference(arm) if is_chosen else None
                row = _place(variant.trials[0]) | {
                    "chosen": is_chosen,
                    "baseline": scenario.baseline.name,
                    "seeds": len(variant.counted),
                    "status": wording.statuses(variant),
                    "test_accuracy": variant.mean("test_accuracy"),
                    "difference": gap and gap.mean,
                    "difference_low": gap and gap.low,
                    "difference_high": gap and gap.high,
                    "target": scenario.target,
                    "target_status": wording.reach(variant) if scenario.target else None,
                }
                means = {name: variant.mean(name) for name in measures.names(scenario.metric)}
                standing = baselines.standing(scenario, arm)._asdict()
                standing = standing if is_chosen else dict.fromkeys(standing)
                rows.append(
                    row
                    | means
                    | {"metric": scenario.metric.name}
                    | standing
                    | {"noise": variant.noise}
                )
    return Table(rows, _keys(analysis))


def runs(analysis: Analysis) -> Table:
    rows = (
        _place(trial)
        | {"seed": trial.entry.seed, "status": trial.status}
        | {"stopped": trial.record and trial.record.stopped}
        | {name: trial.measures.get(name) for name in measures.names(trial.metric)}
        | {"folder": trial.entry.folder, "error": trial.error}
        | {"noise": trial.record and trial.record.privacy and trial.record.privacy.noise}
        for trial in analysis.trials
    )
    return Table(rows, _keys(analysis))


def curves(analysis: Analysis) -> Table:
    """A row for each evaluation of each run. The costs are totals so far."""
    rows = (
        _place(trial) | {"seed": trial.entry.seed, "status": trial.status} | row
        for trial in analysis.trials
        for row in trial.history
        if any(row[name] is not None for name in measures.score_names(trial.metric))
    )
    return Table(rows, _keys(analysis))


def differences(analysis: Analysis) -> Table:
    rows = (
        _scene(scenario)
        | {"arm": arm.name, "baseline": scenario.baseline.name, "measure": measure}
        | _estimate(gap)
        for scenario in analysis.scenarios
        for arm in scenario.rivals
        for measure in _compared(scenario)
        if (gap := scenario.difference(arm, measure))
    )
    return Table(rows, [*_scene(analysis.scenarios[0]), "arm", "baseline", "measure", *ESTIMATE])


def decomposition(analysis: Analysis) -> Table:
    rows = (
        _scene(scenario) | {"arm": parts.arm, "mu": parts.mu, "change": change} | _estimate(gain)
        for scenario in analysis.scenarios
        for parts in decompose(scenario)
        for change, gain in parts.gains.items()
    )
    return Table(rows, [*_scene(analysis.scenarios[0]), "arm", "mu", "change", *ESTIMATE])


def _compared(scenario: Scenario) -> list[str]:
    metric, unlike = scenario.metric, "rounds_to_target" if scenario.footing else "trips_to_target"
    scores = [name for name in measures.score_names(metric) if name.startswith("test_")]
    slow = dict.fromkeys(measures.group_names(each)[0] for each in (ACCURACY, metric))
    return [
        *scores,
        *slow,
        *["worst_tenth"] * any(arm.has_personal_models for arm in scenario.arms),
        *(name for name in measures.TO_TARGET if name != unlike),
    ]


def _scene(scenario: Scenario) -> dict[str, Any]:
    return {"scenario": scenario.title, **scenario.choices}


def _place(trial: Trial) -> dict[str, Any]:
    entry = trial.entry
    names = {"scenario": label(entry.scenario), "arm": entry.arm, "sweep": label(entry.sweep)}
    return names | _varied(trial)


def _varied(trial: Trial) -> dict[str, Any]:
    choices = trial.entry.scenario | trial.entry.arm_choices | trial.entry.sweep
    # The planned rounds, where a study varies them, are not the measure of that name.
    return {"rounds_planned" if key == "rounds" else key: value for key, value in choices.items()}


def _keys(analysis: Analysis) -> list[str]:
    return [key for trial in analysis.trials for key in _place(trial)]


def _estimate(gap: Estimate) -> dict[str, Any]:
    cells = gap.seeds, gap.mean, gap.low, gap.high, gap.is_clear, gap.seeds_to_settle
    return dict(zip(ESTIMATE, cells, strict=True))
