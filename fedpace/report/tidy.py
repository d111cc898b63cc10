"""A study's numbers as tidy tables: a row for each observation, a column for each variable."""

from typing import Any

from fedpace.common.tasks.metrics import ACCURACY
from fedpace.report import contrasts, wording
from fedpace.report.table import Table
from fedpace.studies import measures
from fedpace.studies.analysis import Analysis, Scenario
from fedpace.studies.intervals import Estimate
from fedpace.studies.labels import label
from fedpace.studies.trial import Trial

ESTIMATE = ("seeds", "difference", "low", "high", "clear", "seeds_to_settle")


def summary(analysis: Analysis) -> Table:
    """Return summary.csv: the means over seeds of each scenario, arm and swept value."""
    rows = []
    for scenario in analysis.scenarios:
        for arm in scenario.arms:
            for variant in arm.variants:
                is_chosen = variant is arm.chosen
                gap = scenario.difference(arm) if is_chosen else None
                row = _run_cells(variant.trials[0]) | {
                    "chosen": is_chosen,
                    "baseline": scenario.baseline.name,
                    "seeds": len(variant.included),
                    "status": wording.statuses(variant),
                    "test_accuracy": variant.mean("test_accuracy"),
                    "difference": gap and gap.mean,
                    "difference_low": gap and gap.low,
                    "difference_high": gap and gap.high,
                    "target": scenario.target,
                    "target_status": wording.target_status(variant) if scenario.target else None,
                }
                row |= {name: variant.mean(name) for name in measures.names(scenario.metric)}
                row["metric"] = scenario.metric.name
                versus = contrasts.versus_baselines(scenario, arm) if is_chosen else None
                row |= (versus or contrasts.VersusBaselines())._asdict()
                rows.append(row | {"noise": variant.noise, "relation": variant.relation})
    return Table(rows, _run_columns(analysis))


def runs(analysis: Analysis) -> Table:
    """Return runs.csv: the measures of each run."""
    rows = (
        _run_cells(trial)
        | {"seed": trial.entry.seed, "status": trial.status}
        | {"stopped": trial.record and trial.record.stopped}
        | {name: trial.measures.get(name) for name in measures.names(trial.metric)}
        | {"folder": trial.entry.folder, "error": trial.error}
        | {"noise": trial.record and trial.record.privacy and trial.record.privacy.noise}
        | {"relation": trial.record and trial.record.privacy and trial.record.privacy.relation}
        for trial in analysis.trials
    )
    return Table(rows, _run_columns(analysis))


def curves(analysis: Analysis) -> Table:
    """Return curves.csv: each evaluation of each run, with the total costs so far."""
    rows = (
        _run_cells(trial) | {"seed": trial.entry.seed, "status": trial.status} | row
        for trial in analysis.trials
        for row in trial.history
        if any(row[name] is not None for name in measures.score_names(trial.metric))
    )
    return Table(rows, _run_columns(analysis))


def differences(analysis: Analysis) -> Table:
    """Return differences.csv: each arm minus the baseline, for each measure."""
    rows = (
        _scenario_cells(scenario)
        | {"arm": arm.name, "baseline": scenario.baseline.name, "measure": measure}
        | _estimate_cells(gap)
        for scenario in analysis.scenarios
        for arm in scenario.other_arms
        for measure in _compared_measures(scenario)
        if (gap := scenario.difference(arm, measure))
    )
    return Table(
        rows, [*_scenario_cells(analysis.scenarios[0]), "arm", "baseline", "measure", *ESTIMATE]
    )


def decomposition(analysis: Analysis) -> Table:
    """Return decomposition.csv: the gains from keeping partial work and from mu."""
    rows = (
        _scenario_cells(scenario)
        | {"arm": parts.arm.title, "mu": parts.mu, "change": change}
        | _estimate_cells(gain)
        for scenario in analysis.scenarios
        for parts in contrasts.decompose(scenario)
        for change, gain in parts.gains.items()
    )
    return Table(rows, [*_scenario_cells(analysis.scenarios[0]), "arm", "mu", "change", *ESTIMATE])


def _compared_measures(scenario: Scenario) -> list[str]:
    metric, skipped = scenario.metric, "rounds_to_target" if scenario.basis else "trips_to_target"
    scores = [name for name in measures.score_names(metric) if name.startswith("test_")]
    slow = dict.fromkeys(measures.group_names(each)[0] for each in (ACCURACY, metric))
    return [
        *scores,
        *slow,
        *["worst_tenth"] * any(arm.has_personal_models for arm in scenario.arms),
        *(name for name in measures.TO_TARGET if name != skipped),
    ]


def _scenario_cells(scenario: Scenario) -> dict[str, Any]:
    return {"scenario": scenario.title, **scenario.choices}


def _run_cells(trial: Trial) -> dict[str, Any]:
    entry = trial.entry
    names = {"scenario": label(entry.scenario), "arm": entry.arm, "sweep": label(entry.sweep)}
    choices = entry.scenario | entry.arm_choices | entry.sweep
    # The column `rounds` is taken by the rounds that were done.
    return names | {"rounds_planned" if key == "rounds" else key: v for key, v in choices.items()}


def _run_columns(analysis: Analysis) -> list[str]:
    return [key for trial in analysis.trials for key in _run_cells(trial)]


def _estimate_cells(gap: Estimate) -> dict[str, Any]:
    cells = gap.seeds, gap.mean, gap.low, gap.high, gap.is_significant, gap.seeds_needed
    return dict(zip(ESTIMATE, cells, strict=True))
