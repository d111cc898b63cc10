"""FedProx changes two things in FedAvg: it keeps partial work, and it adds mu. Which one pays?"""

from dataclasses import dataclass

from fedpace.common.config.settings import Settings
from fedpace.report.analysis import Scenario, Variant
from fedpace.report.intervals import Estimate

MU, PARTIAL_WORK = "algorithm.mu", "algorithm.partial_work"
KEEPING, ADDING_MU, BOTH, MU_ALONE = "keeping partial work", "then adding mu", "both", "mu alone"


@dataclass(frozen=True)
class Decomposition:
    arm: str
    mu: float
    gains: dict[str, Estimate]
    """In the test score. KEEPING and ADDING_MU sum to BOTH."""


def decompose(scenario: Scenario) -> list[Decomposition]:
    """One for each arm that keeps partial work with a mu, if the study has the runs between."""
    found = []
    for arm in scenario.arms:
        candidates = (v for v in arm.ranking if _is_usable(v) and v.settings[MU] > 0)
        both = next((v for v in candidates if v.settings[PARTIAL_WORK] == "keep"), None)
        if both and (gains := _gains(scenario, both)):
            found.append(Decomposition(arm.title, both.settings[MU], gains))
    return found


def _gains(scenario: Scenario, both: Variant) -> dict[str, Estimate]:
    cells = {
        (variant.settings[PARTIAL_WORK], variant.settings[MU]): variant
        for arm in scenario.arms
        for variant in arm.variants
        if _is_usable(variant) and _otherwise(variant) == _otherwise(both)
    }
    mu = both.settings[MU]
    plain, keep, keep_mu, drop_mu = ("drop", 0), ("keep", 0), ("keep", mu), ("drop", mu)
    if not {plain, keep} <= cells.keys():
        return {}
    steps = {KEEPING: (keep, plain), ADDING_MU: (keep_mu, keep), BOTH: (keep_mu, plain)}
    steps |= {MU_ALONE: (drop_mu, plain)} if drop_mu in cells else {}
    # The same seeds throughout, or the parts would not add up.
    score, used = scenario.metric.test, {cell for pair in steps.values() for cell in pair}
    seeds = set.intersection(*(set(cells[cell].values(score)) for cell in used))
    gains = {
        name: cells[after].minus(cells[before], score, len(steps), seeds)
        for name, (after, before) in steps.items()
    }
    return {name: gain for name, gain in gains.items() if gain}


def _is_usable(variant: Variant) -> bool:
    is_ours = variant.settings.get("algorithm.name") in ("fedavg", "fedprox")
    return is_ours and bool(variant.counted) and not variant.diverged


def _otherwise(variant: Variant) -> Settings:
    # The scenario's arms may have been run before and after the study's folder moved.
    ignored = ("seed", "data.path", "algorithm.name", MU, PARTIAL_WORK)
    dataset = variant.counted[0].record and variant.counted[0].record.dataset
    return {k: v for k, v in variant.settings.items() if k not in ignored} | {"dataset": dataset}
