"""A scenario's arms side by side, in the words that the page and the terminal share."""

from collections.abc import Callable

from fedpace.report import baselines, wording
from fedpace.report.analysis import Arm, Scenario, Variant
from fedpace.report.measures import group_names
from fedpace.report.wording import NOTHING, number

DIFFERENCE = "difference (95% interval)"
COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "rounds": ("rounds", number),
    "trips": ("trips", number),
    "fleet_seconds": ("fleet time", wording.seconds),
    "bytes": ("traffic", wording.size),
}


def ranked(scenario: Scenario) -> list[Arm]:
    return sorted(scenario.arms, key=lambda arm: (bool(arm.chosen.diverged), -arm.merit))


def rows(scenario: Scenario, *, compact: bool = False) -> list[dict[str, str]]:
    """The best arm first. A column that is empty for every arm is left out."""
    found = [_row(scenario, arm, compact) for arm in ranked(scenario)]
    filled = [title for title in found[0] if any(row[title] != NOTHING for row in found)]
    return [{title: row[title] for title in filled} for row in found]


def _row(scenario: Scenario, arm: Arm, compact: bool) -> dict[str, str]:
    variant, metric = arm.chosen, scenario.metric
    row = {"arm": arm.title, metric.title: metric.show(arm.score), DIFFERENCE: NOTHING}
    if gap := scenario.difference(arm):
        row[DIFFERENCE] = f"{wording.change(gap.mean, metric)} ({wording.interval(gap, metric)})"
    elif scenario.rivals and arm is scenario.baseline:
        row[DIFFERENCE] = "baseline"
    if not compact:
        row.setdefault("loss", number(variant.mean("test_loss")))
        spread = [
            metric.show(p) for name in metric.percentiles if (p := variant.mean(name)) is not None
        ]
        row[f"users' {metric.title}: p10, p50, p90"] = " · ".join(spread) or NOTHING
        if any(each.has_personal_models for each in scenario.arms):
            row["worst tenth"] = metric.show(variant.mean("worst_tenth"))
            row["scored with"] = "own models" if arm.has_personal_models else "the global model"
            row["users never trained"] = number(variant.mean("untrained_users") or None)
        standing = baselines.standing(scenario, arm)
        row["gap closed"] = wording.share(standing.gap_closed)
        row["users worse off than alone"] = wording.share(standing.worse_than_alone)
        row[f"slow users' {metric.title}"] = metric.show(variant.mean(group_names(metric)[0]))
    if scenario.target:
        for cost in scenario.costs[-1:] if compact else [*scenario.costs, "bytes"]:
            row[f"{COSTS[cost][0]} to {wording.target(scenario.target, metric)}"] = _to_target(
                variant, cost
            )
    if scenario.footing and not compact:
        row["trips"] = number(variant.mean("trips"))
        row["traffic"] = NOTHING if (sent := variant.mean("bytes")) is None else wording.size(sent)
    if not compact:
        row["staleness"] = number(variant.mean("staleness"))
        row["slow users' share of work"] = wording.share(variant.mean("slow_work_share"))
        done, wasted = variant.mean("steps_done"), variant.mean("steps_thrown_away")
        row["steps done"] = number(done)
        row["thrown away"] = f"{(wasted or 0) / done:.0%}" if done else NOTHING
        row |= {name: number(variant.mean(name)) for name in ("dissimilarity", "inexactness")}
    row["epsilon"] = number(variant.mean("epsilon"))
    if variant.values("epsilon_if_secret"):
        row["epsilon"] = "no guarantee (seeded noise)"
    whole = variant.statuses.keys() == {"complete"}
    return row | {"seeds": str(len(variant.trials)) if whole else wording.statuses(variant)}


def _to_target(variant: Variant, cost: str) -> str:
    if (value := variant.mean(f"{cost}_to_target")) is not None:
        return COSTS[cost][1](value)
    reach = wording.reach(variant)
    return reach if reach.startswith("not") else NOTHING
