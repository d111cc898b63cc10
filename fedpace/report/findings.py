"""The sentences that follow a scenario's headline, each written only if the runs support it."""

import math
from collections.abc import Iterator

from fedpace.report import contrasts, wording
from fedpace.report.wording import difference, listing, number, score, share, verb
from fedpace.studies.analysis import Arm, Scenario
from fedpace.studies.intervals import MAX_SEEDS, Estimate
from fedpace.studies.labels import short_key
from fedpace.studies.measures import group_names


def of_scenario(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    """Yield all findings. `ranked` holds the arms that can win, best first."""
    federated = [arm for arm in ranked if not arm.baseline_kind]
    yield from _basis(scenario)
    yield from _top_two(scenario, ranked)
    yield from _trivial_baseline(scenario, ranked)
    yield from _decomposition(scenario)
    yield from _personal_models(scenario, ranked)
    yield from _gap_closed(scenario, federated)
    yield from _worse_than_local(scenario, federated)
    yield from _target(scenario)
    yield from _slow_users(scenario, ranked)
    yield from _balance(ranked)
    yield from _seeds_needed(scenario, ranked)
    yield from _sweeps(scenario)
    for arm in (arm for arm in scenario.arms if arm.chosen.diverged):
        seeds = len(arm.chosen.trials)
        yield f"{arm} diverged{f' at {arm.chosen.diverged} of {seeds} seeds' * (seeds > 1)}."


def _significance(gap: Estimate) -> str:
    if gap.margin is None:
        return ""
    return f", which is {'not ' * gap.is_inconclusive}significant"


def _basis(scenario: Scenario) -> Iterator[str]:
    if not (basis := scenario.basis) or not scenario.other_arms:
        return
    timed = basis.cost == "fleet_seconds"
    why = "" if timed else " (time cannot be used, as no devices were timed or simulated)"
    amount = wording.cost(basis.cost, basis.amount)
    yield f"The arms' rounds are not comparable, so all arms are compared after {amount}{why}."
    if basis.shortest:
        remedy = "give all arms the same stop.fleet_seconds" if timed else "give it more rounds"
        yield (
            f"{basis.shortest} ends at that point, so later rounds of the other arms are ignored. "
            f"To use them, {remedy}."
        )
    if late := [a for a in scenario.arms if a.chosen.included and not a.chosen.values("rounds")]:
        yield f"There is no score for {listing(map(str, late))}, whose first round ended later."


def _top_two(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    top, metric = ranked[:2], scenario.metric
    if len(top) < 2 or any(arm is scenario.baseline for arm in top):
        return
    # This pair was picked after seeing the scores, so the correction covers all pairs.
    gap = top[0].chosen.minus(top[1].chosen, metric.test, math.comb(len(scenario.arms), 2))
    if gap and gap.margin is not None:
        pair = listing(f"{arm} ({score(arm.score, metric)})" for arm in top)
        yield (
            f"The two best arms are {pair}. They differ by {difference(gap, metric)}"
            f"{_significance(gap)}."
        )


def _trivial_baseline(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    if (trivial := scenario.trivial_score) is None:
        return
    metric = scenario.metric
    what = "the commonest class" if metric.is_share else "the mean"
    text = f"Always guessing {what} scores {score(trivial, metric)}."
    if weak := [str(arm) for arm in ranked if arm.merit <= metric.merit(trivial) + 1e-12]:
        text += f" {listing(weak)} {verb('fail', weak)} to beat this trivial baseline."
    yield text


def _decomposition(scenario: Scenario) -> Iterator[str]:
    for _, mu, gains in contrasts.decompose(scenario):
        keeping, adding = gains[contrasts.KEEPING], gains[contrasts.ADDING_MU]
        yield (
            f"Keeping stragglers' partial work changes the score by "
            f"{difference(keeping, scenario.metric)}. Adding the proximal term (mu={mu:g}) "
            f"changes it by a further {difference(adding, scenario.metric)}."
        )


def _personal_models(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    if not (personal := [arm for arm in ranked if arm.has_personal_models]):
        return
    yield f"With {listing(map(str, personal))}, each user is scored with their personal model."
    counts = ((arm, arm.chosen.mean("untrained_users")) for arm in personal)
    if untrained := [f"{wording.cost('users', n)} with {arm}" for arm, n in counts if n]:
        yield f"Users who never trained are scored with the global model: {listing(untrained)}."
    for arm in (arm for arm in personal if not arm.chosen.values("test_loss")):
        yield f"With {arm}, some users' own models diverged, so its score is unreliable."
    yield from _user_group(scenario, ranked, "the median user", scenario.metric.percentiles[1])
    yield from _user_group(scenario, ranked, "the worst 10% of users", "worst_tenth")


def _user_group(scenario: Scenario, ranked: list[Arm], who: str, measure: str) -> Iterator[str]:
    metric, baseline = scenario.metric, scenario.baseline
    arms = (arm for arm in ranked if arm.baseline_kind != "central")
    if not (gaps := [(arm, gap) for arm in arms if (gap := scenario.difference(arm, measure))]):
        return
    best, best_gap = max(gaps, key=lambda pair: metric.merit(pair[1].mean))
    better = [str(arm) for arm, gap in gaps if gap.is_significant and metric.merit(gap.mean) > 0]
    yield (
        f"For {who}, {listing(better or ['no arm'])} {'are' if better[1:] else 'is'} significantly "
        f"better than {baseline} ({score(baseline.chosen.mean(measure), metric)}). The best other "
        f"arm, {best}, differs from it by {difference(best_gap, metric)}."
    )


def _gap_closed(scenario: Scenario, arms: list[Arm]) -> Iterator[str]:
    local, central = (contrasts.best_baseline(scenario, kind) for kind in ("local", "central"))
    if not (local and central and (gap := contrasts.central_minus_local(scenario))):
        return
    metric = scenario.metric
    text = (
        f"Local training (each user alone) scores {score(local.score, metric)}, and central "
        f"training (all data pooled) scores {score(central.score, metric)}."
    )
    shares = ((arm, contrasts.versus_baselines(scenario, arm).gap_closed) for arm in arms)
    if metric.merit(gap.mean) <= 0:
        text += " Pooling does not help, so there is no gap for federated training to close."
    elif closed := [f"{share(value)} with {arm}" for arm, value in shares if value is not None]:
        text += f" The share of this gap closed is {listing(closed)}."
        if not gap.is_significant:
            text += (
                " These shares are unreliable, as local and central do not differ significantly."
            )
    yield text


def _worse_than_local(scenario: Scenario, arms: list[Arm]) -> Iterator[str]:
    shares = ((arm, contrasts.versus_baselines(scenario, arm).worse_than_alone) for arm in arms)
    worse = [f"{share(value)} with {arm}" for arm, value in shares if value is not None]
    if worse and (local := contrasts.best_baseline(scenario, "local")):
        trial = local.chosen.included[0]
        rounds = sum(bool(row.weight) for row in trial.ledger()) / len(trial.users())
        yield (
            f"The share of users who score worse than with local training is {listing(worse)}. "
            f"In local training, the average user trained in {wording.cost('rounds', rounds)}."
        )


def _target(scenario: Scenario) -> Iterator[str]:
    if not scenario.target:
        return
    goal = (
        f"the target {scenario.metric.title} of {wording.target(scenario.target, scenario.metric)}"
    )
    unit = scenario.costs[-1 if scenario.has("fleet_seconds_to_target") else 0]
    measure = f"{unit}_to_target"

    def cost(arm: Arm) -> str:
        return wording.cost(unit, arm.chosen.mean(measure))

    if reached := [arm for arm in scenario.arms if arm.chosen.values(measure)]:
        first = min(reached, key=lambda arm: arm.chosen.mean(measure) or 0)
        text = f"{first} reaches {goal} in {cost(first)}"
        if gap := scenario.difference(first, measure):
            text += f", while {scenario.baseline} needs {cost(scenario.baseline)}"
            if gap.margin is not None:
                text += f". The saving is {'not ' * gap.is_inconclusive}significant"
        elif len(reached) > 1:
            text += ", and no other arm is faster"
        yield f"{text}."
    missed = [a for a in scenario.arms if wording.target_status(a.chosen).startswith("not")]
    if never := [str(arm) for arm in missed if not arm.chosen.reached]:
        yield f"{listing(never)} {verb('fail', never)} to reach {goal}."
    if sometimes := [str(arm) for arm in missed if arm.chosen.reached]:
        yield f"{listing(sometimes)} {verb('meet', sometimes)} {goal} at only some seeds."


def _slow_users(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    metric, (slow, _) = scenario.metric, group_names(scenario.metric)
    # Where stragglers are drawn at random, no user is really slow.
    arms = [
        a for a in ranked if a.chosen.values(slow) and not a.chosen.settings["stragglers.share"]
    ]
    if not arms:
        return
    best = max(arms, key=lambda arm: metric.merit(arm.chosen.mean(slow) or 0))
    text = f"Slow users' test {metric.title} is {metric.show(best.chosen.mean(slow))} with {best}"
    if gap := scenario.difference(best, slow):
        text += f". That differs from {scenario.baseline} by {difference(gap, metric)}"
        text += _significance(gap)
    elif len(arms) > 1:
        text += ", and no better with any other arm"
    yield f"{text}."


def _balance(arms: list[Arm]) -> Iterator[str]:
    """Describe how far asynchronous training and non-uniform selection favour fast devices."""
    means = ((arm, arm.chosen.mean("staleness")) for arm in arms)
    if stale := [f"{number(mean)} for {arm}" for arm, mean in means if mean is not None]:
        yield f"Mean staleness (server steps taken while a user trains) is {listing(stale)}."
    if not (stale or any(arm.chosen.settings["selection.name"] != "uniform" for arm in arms)):
        return
    if arms := [arm for arm in arms if arm.chosen.values("slow_work_share")]:
        steps = (f"{share(arm.chosen.mean('slow_work_share'))} with {arm}" for arm in arms)
        yield (
            f"Slow users hold {share(arms[0].chosen.mean('slow_data_share'))} of the training "
            f"data. Their share of the aggregated training steps is {listing(steps)}."
        )


def _seeds_needed(scenario: Scenario, ranked: list[Arm]) -> Iterator[str]:
    gaps = ((arm, scenario.difference(arm)) for arm in ranked)
    needed = [(arm, gap.seeds_needed) for arm, gap in gaps if gap and gap.is_inconclusive]
    lead = f"To confirm a difference from {scenario.baseline} of the size seen here, you would need"
    if near := [f"{seeds} seeds for {arm}" for arm, seeds in needed if seeds]:
        yield f"{lead} about {listing(near)}."
    if far := [str(arm) for arm, seeds in needed if not seeds]:
        yield f"{'You would need' if near else lead} over {MAX_SEEDS:,} seeds for {listing(far)}."


def _sweeps(scenario: Scenario) -> Iterator[str]:
    if scenario.tuning:
        yield "The swept values were chosen on separate tuning seeds, which are not reported here."
    for arm in (scenario.tuning or scenario).arms:
        ran = [variant for variant in arm.variants if variant.included and not variant.diverged]
        # As when the validation samples are all of one class, and so have no AUC.
        if len(ran) > 1 and not any(each.values(each.metric.validation) for each in ran):
            yield f"{arm} has no validation score to choose by, so it uses its first swept value."
            continue
        for key, chosen in arm.chosen.sweep.items() if arm.chosen.included else []:
            values = {variant.sweep[key] for variant in arm.variants}
            numbers = sorted(value for value in values if type(value) in (int, float))
            if len(numbers) == len(values) > 2 and chosen and chosen in (numbers[0], numbers[-1]):
                end, further = (
                    ("smallest", "smaller") if chosen == numbers[0] else ("largest", "larger")
                )
                yield (
                    f"The best {short_key(key)} for {arm} was the {end} one tried, so a {further} "
                    "one may be better still."
                )
