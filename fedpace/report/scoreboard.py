"""The table of a scenario's arms, which the page, the notebook and the terminal share."""

from collections.abc import Callable

from fedpace.report import contrasts, wording
from fedpace.report.wording import EMPTY, number, share
from fedpace.studies.analysis import Analysis, Arm, Scenario
from fedpace.studies.measures import group_names

DIFFERENCE = "difference (95% interval)"
COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "rounds": ("rounds", number),
    "trips": ("trips", number),
    "fleet_seconds": ("fleet time", wording.seconds),
    "bytes": ("traffic", wording.size),
}


def ranked(scenario: Scenario) -> list[Arm]:
    """Return all arms, best first, with those that diverged last."""
    return sorted(scenario.arms, key=lambda arm: (bool(arm.chosen.diverged), -arm.merit))


def rows(scenario: Scenario, *, compact: bool = False) -> list[dict[str, str]]:
    """Return a row of text for each arm, without the columns that are empty in all."""
    found = [_row(scenario, arm, compact) for arm in ranked(scenario)]
    filled = [title for title in found[0] if any(row[title] != EMPTY for row in found)]
    return [{title: row[title] for title in filled} for row in found]


def all_rows(analysis: Analysis) -> list[dict[str, str]]:
    """Return the compact rows of all scenarios, with the same columns in each."""
    is_named = len(analysis.scenarios) > 1
    found = [
        ({"scenario": scenario.title} if is_named else {}) | row
        for scenario in analysis.scenarios
        for row in rows(scenario, compact=True)
    ]
    titles = sorted(dict.fromkeys(t for row in found for t in row), key=lambda t: t == "seeds")
    return [{title: row.get(title, EMPTY) for title in titles} for row in found]


def _row(scenario: Scenario, arm: Arm, compact: bool) -> dict[str, str]:
    variant, metric = arm.chosen, scenario.metric
    row = {"arm": arm.title, metric.title: metric.show(arm.score), DIFFERENCE: EMPTY}
    if gap := scenario.difference(arm):
        row[DIFFERENCE] = f"{wording.signed(gap.mean, metric)} ({wording.interval(gap, metric)})"
    elif scenario.other_arms and arm is scenario.baseline:
        row[DIFFERENCE] = "baseline"
    if compact:
        row |= _target_cells(scenario, arm, scenario.costs[-1:])
    else:
        row.setdefault("loss", number(variant.mean("test_loss")))
        row |= _user_cells(scenario, arm) | _target_cells(scenario, arm, [*scenario.costs, "bytes"])
        row |= _training_cells(scenario, arm)
    row["epsilon"] = number(variant.mean("epsilon"))
    if variant.values("epsilon_if_secret"):
        row["epsilon"] = "no guarantee (seeded noise)"
    all_complete = variant.statuses.keys() == {"complete"}
    return row | {"seeds": str(len(variant.trials)) if all_complete else wording.statuses(variant)}


def _user_cells(scenario: Scenario, arm: Arm) -> dict[str, str]:
    mean, metric = arm.chosen.mean, scenario.metric
    spread = [metric.show(p) for name in metric.percentiles if (p := mean(name)) is not None]
    cells = {f"per-user {metric.title} (p10 · p50 · p90)": " · ".join(spread) or EMPTY}
    if any(each.has_personal_models for each in scenario.arms):
        cells["worst 10% of users"] = metric.show(mean("worst_tenth"))
        cells["model scored"] = "personal" if arm.has_personal_models else "global"
        cells["users who never trained"] = number(mean("untrained_users") or None)
    versus = contrasts.versus_baselines(scenario, arm)
    return cells | {
        "local-to-central gap closed": share(versus.gap_closed),
        "users worse than local": share(versus.worse_than_alone),
        f"slow users' {metric.title}": metric.show(mean(group_names(metric)[0])),
    }


def _target_cells(scenario: Scenario, arm: Arm, costs: list[str]) -> dict[str, str]:
    if not scenario.target:
        return {}
    goal, status = (
        wording.target(scenario.target, scenario.metric),
        wording.target_status(arm.chosen),
    )
    cells, missing = {}, status if status.startswith("not") else EMPTY
    for cost in costs:
        (title, show), value = COSTS[cost], arm.chosen.mean(f"{cost}_to_target")
        cells[f"{title} to reach {goal}"] = missing if value is None else show(value)
    return cells


def _training_cells(scenario: Scenario, arm: Arm) -> dict[str, str]:
    mean, cells = arm.chosen.mean, {}
    for cost in ("trips", "bytes") if scenario.basis else ():
        (title, show), value = COSTS[cost], mean(cost)
        cells[f"total {title}"] = EMPTY if value is None else show(value)
    done, discarded = mean("steps_done"), mean("steps_thrown_away") or 0
    return cells | {
        "mean staleness": number(mean("staleness")),
        "slow users' share of steps": share(mean("slow_work_share")),
        "local steps": number(done),
        "steps discarded": f"{discarded / done:.0%}" if done else EMPTY,
        "gradient dissimilarity": number(mean("dissimilarity")),
        "inexactness": number(mean("inexactness")),
    }
