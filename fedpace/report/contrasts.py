"""Comparisons between particular arms: with local and central training, and FedProx's ablation."""

from statistics import fmean
from typing import NamedTuple

from fedpace.common.config.settings import Settings
from fedpace.studies.analysis import Arm, Scenario, Variant
from fedpace.studies.intervals import Estimate
from fedpace.studies.measures import user_scores

MU, PARTIAL_WORK = "algorithm.mu", "algorithm.partial_work"
KEEPING, ADDING_MU, BOTH, MU_ALONE = "keeping partial work", "then adding mu", "both", "mu alone"


class VersusBaselines(NamedTuple):
    """How an arm compares with local and central training. The fields are CSV columns."""

    gap_closed: float | None = None
    """From 0 at the local score to 1 at the central one. None unless central is better."""
    worse_than_alone: float | None = None
    """The share of users who score worse than with local training."""
    better_than_alone: float | None = None


class Decomposition(NamedTuple):
    """FedProx's gain over FedAvg, split between keeping partial work and the proximal term."""

    arm: Arm
    mu: float
    gains: dict[str, Estimate]
    """Differences in the test score. KEEPING and ADDING_MU sum to BOTH."""


def best_baseline(scenario: Scenario, kind: str) -> Arm | None:
    """Return the best `local` or `central` arm."""
    arms = (arm for arm in scenario.arms if arm.baseline_kind == kind and arm.score is not None)
    return max(arms, key=lambda arm: arm.merit, default=None)


def central_minus_local(scenario: Scenario) -> Estimate | None:
    """Return the gap in test score between central and local training, if both were run."""
    local, central = best_baseline(scenario, "local"), best_baseline(scenario, "central")
    if not (local and central):
        return None
    return central.chosen.minus(local.chosen, scenario.metric.test, 1)


def versus_baselines(scenario: Scenario, arm: Arm) -> VersusBaselines:
    """Compare an arm with the scenario's local and central arms."""
    local, metric = best_baseline(scenario, "local"), scenario.metric
    if not local or arm is local or not (gain := arm.chosen.minus(local.chosen, metric.test, 1)):
        return VersusBaselines()
    gap = None if arm.baseline_kind else central_minus_local(scenario)
    closed = gain.mean / gap.mean if gap and metric.merit(gap.mean) > 0 else None
    if not (gains := _user_gains(arm.chosen, local.chosen)):
        return VersusBaselines(closed)
    return VersusBaselines(closed, fmean(g < -1e-9 for g in gains), fmean(g > 1e-9 for g in gains))


def decompose(scenario: Scenario) -> list[Decomposition]:
    """Decompose each arm that keeps partial work with mu above 0, if the arms between exist."""
    found = []
    for arm in scenario.arms:
        candidates = (v for v in arm.ranking if _is_usable(v) and v.settings[MU] > 0)
        both = next((v for v in candidates if v.settings[PARTIAL_WORK] == "keep"), None)
        if both and (gains := _ablation_gains(scenario, both)):
            found.append(Decomposition(arm, both.settings[MU], gains))
    return found


def _user_gains(variant: Variant, local: Variant) -> list[float]:
    """Return each user's gain over local training, averaged over the shared seeds."""
    local_runs, metric = {trial.entry.seed: trial for trial in local.included}, variant.metric
    gains: dict[str, list[float]] = {}
    for trial in variant.included:
        if not (other := local_runs.get(trial.entry.seed)):
            continue
        if trial.is_truncated or other.is_truncated:
            return []
        ours, theirs = (user_scores(each.users(), metric) for each in (trial, other))
        for user in ours.keys() & theirs.keys():
            gains.setdefault(user, []).append(metric.merit(ours[user] - theirs[user]))
    return list(map(fmean, gains.values()))


def _ablation_gains(scenario: Scenario, both: Variant) -> dict[str, Estimate]:
    cells = {
        (variant.settings[PARTIAL_WORK], variant.settings[MU]): variant
        for arm in scenario.arms
        for variant in arm.variants
        if _is_usable(variant) and _other_settings(variant) == _other_settings(both)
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
    is_related = variant.settings.get("algorithm.name") in ("fedavg", "fedprox")
    return is_related and bool(variant.included) and not variant.diverged


def _other_settings(variant: Variant) -> Settings:
    # data.path differs between arms that ran before and after the study's folder moved.
    ignored = ("seed", "data.path", "algorithm.name", MU, PARTIAL_WORK)
    dataset = variant.included[0].record and variant.included[0].record.dataset
    return {k: v for k, v in variant.settings.items() if k not in ignored} | {"dataset": dataset}
