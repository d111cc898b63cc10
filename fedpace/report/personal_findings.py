"""The verdict's sentences on users' own models, and on the two baselines."""

from collections.abc import Iterator

from fedpace.report import baselines, wording
from fedpace.report.analysis import Arm, Scenario
from fedpace.report.wording import gain, listing, score


def findings(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    if own := [str(arm) for arm in ranked if arm.has_personal_models]:
        yield f"Under {listing(own)}, each user is scored with a model of its own."
        yield from _untrained(ranked)
        for arm in ranked:
            if arm.has_personal_models and not arm.chosen.values("test_loss"):
                yield f"Under {arm}, some users' own models diverged, so its score means little."
        yield from _users(scenario, ranked, "the median user", scenario.metric.percentiles[1])
        yield from _users(scenario, ranked, "the worst tenth of users", "worst_tenth")
    yield from _gap(scenario, [arm for arm in ranked if not arm.baseline])
    yield from _alone(scenario, [arm for arm in ranked if not arm.baseline])


def _untrained(arms: list[Arm]) -> Iterator[str]:
    counts = [(arm, count) for arm in arms if (count := arm.chosen.mean("untrained_users"))]
    if counts:
        which = listing(f"{wording.number(count)} under {arm}" for arm, count in counts)
        yield f"Users who never trained count too, with the global model as it is: {which}."


def _users(scenario: Scenario, arms: list[Arm], who: str, measure: str) -> Iterator[str]:
    metric, baseline = scenario.metric, scenario.baseline
    rivals = (arm for arm in arms if arm.baseline != "central")
    if not (gaps := [(a, gap) for a in rivals if (gap := scenario.difference(a, measure))]):
        return
    best, gap = max(gaps, key=lambda pair: metric.merit(pair[1].mean))
    winners = [str(arm) for arm, each in gaps if each.is_clear and metric.merit(each.mean) > 0]
    finding = (
        f"{listing(winners)} clearly beat{'s' * (len(winners) == 1)}"
        if winners
        else "no arm clearly beats"
    )
    yield (
        f"For {who}, {finding} {baseline} at {score(baseline.chosen.mean(measure), metric)}. The "
        f"best other arm is {best}, with {gain(gap, metric)}."
    )


def _gap(scenario: Scenario, arms: list[Arm]) -> Iterator[str]:
    local, central = (baselines.baseline(scenario, kind) for kind in ("local", "central"))
    if not (local and central and (gap := baselines.gap(scenario))):
        return
    metric = scenario.metric
    ends = (
        f"Training alone scores {score(local.score, metric)}, and all the data in one place "
        f"{score(central.score, metric)}"
    )
    if metric.merit(gap.mean) <= 0:
        yield f"{ends}, so there is no gap for federating to close."
        return
    shares = ((arm, baselines.standing(scenario, arm).gap_closed) for arm in arms)
    if closed := [f"{arm} {wording.share(share)}" for arm, share in shares if share is not None]:
        doubt = "" if gap.is_clear else " The gap itself is not clear, so those shares are rough."
        yield f"{ends}. The share of that gap which each closes is: {listing(closed)}.{doubt}"
    else:
        yield f"{ends}."


def _alone(scenario: Scenario, arms: list[Arm]) -> Iterator[str]:
    shares = [(arm, baselines.standing(scenario, arm).worse_than_alone) for arm in arms]
    worse = [f"{wording.share(share)} with {arm}" for arm, share in shares if share is not None]
    if worse and (local := baselines.baseline(scenario, "local")):
        trial = local.chosen.counted[0]
        turns = sum(bool(row.weight) for row in trial.ledger()) / len(trial.users())
        yield (
            f"The share of users who do worse than alone is {listing(worse)}. Alone, a user "
            f"trained in {wording.spent('rounds', turns)} on average."
        )
