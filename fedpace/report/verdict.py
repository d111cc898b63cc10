"""What the numbers allow one to say, in plain words."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fedpace.common.tasks.metrics import ACCURACY
from fedpace.report import design_findings, pace_findings, wording
from fedpace.report.analysis import Analysis, Arm, Scenario
from fedpace.report.decomposition import ADDING_MU, KEEPING, decompose
from fedpace.report.measures import group_names
from fedpace.report.personal_findings import findings
from fedpace.report.wording import count, gain, listing, score

NO_DIFFERENCE, TOO_FEW = "there is no clear difference", "there are too few finished seeds to tell"


@dataclass(frozen=True)
class Verdict:
    headline: str
    details: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, *self.details])


def of_study(analysis: Analysis) -> Verdict:
    caveats = list(_caveats(analysis))
    if len(analysis.scenarios) == 1:
        only = of_scenario(analysis.scenarios[0])
        return Verdict(only.headline, only.details + caveats)
    total = len(analysis.scenarios)
    tally = Counter(_standing(scenario)[0] for scenario in analysis.scenarios).most_common()
    if len(tally) == 1:
        return Verdict(f"In all {total} scenarios, {tally[0][0]}.", caveats)
    (first, most), *rest = tally
    clauses = [f"In {most} of {total} scenarios {first}", *(f"in {n} {text}" for text, n in rest)]
    return Verdict(f"{'; '.join(clauses)}.", caveats)


def of_scenario(scenario: Scenario) -> Verdict:
    _, headline, *details = _standing(scenario)
    details += [
        *pace_findings.footing(scenario),
        *_runner_up(scenario),
        *_guessing(scenario),
        *_parts(scenario),
    ]
    details += findings(scenario, _ranked(scenario))
    details += [
        *_target(scenario),
        *_slow(scenario),
        *pace_findings.balance(scenario, _ranked(scenario)),
        *design_findings.findings(scenario, _ranked(scenario)),
    ]
    return Verdict(headline, [*details, *_divergence(scenario), *_privacy(scenario)])


def _ranked(scenario: Scenario) -> list[Arm]:
    """An arm that diverged at any seed is no candidate, whatever its other seeds scored. Nor
    is `central`, where there is a choice without it."""
    sound = [arm for arm in scenario.arms if arm.score is not None and not arm.chosen.diverged]
    if len(possible := [arm for arm in sound if arm.baseline != "central"]) > 1:
        sound = sound if scenario.baseline.baseline == "central" else possible
    return sorted(sound, key=lambda arm: arm.merit, reverse=True)


def _tuned(arm: Arm) -> str:
    return f"{arm}{arm.title.removeprefix(arm.name)}"


def _standing(scenario: Scenario) -> list[str]:
    """A clause for the study's tally, a headline, and sentences that back it."""
    ranked, baseline, metric = _ranked(scenario), scenario.baseline, scenario.metric
    if not ranked:
        return ["there is no result", f"There is no test {metric.title} to report."]
    best = ranked[0]
    scored = f"{_tuned(best)} scores {score(best.score, metric)} on the test data"
    if not scenario.rivals:
        rounds = round(best.chosen.mean("rounds") or 0)
        length = (
            wording.spent(*scenario.footing[:2]) if scenario.footing else count(rounds, "round")
        )
        return [f"{best} has no rival", f"{scored} after {length}."]
    gaps = [(arm, gap) for arm in ranked if (gap := scenario.difference(arm))]
    if not gaps:
        lost = [arm for arm in scenario.arms if arm is not best and arm.chosen.diverged]
        if len(lost) == len(scenario.rivals):
            finding = f"only {best} never diverged"
            return [finding, f"Only {best} never diverged.", f"{scored}."]
        return [TOO_FEW, f"{scored}, with no finished pair of runs to compare."]
    top, top_gap = next(
        ((a, gap) for a, gap in gaps if gap.is_clear and metric.merit(gap.mean) > 0), gaps[0]
    )
    evidence = (
        f"{_tuned(top)} scores {score(top.score, metric)} against "
        f"{score(baseline.score, metric)} for "
        f"{_tuned(baseline)}: {gain(top_gap, metric)}"
    ) + ("." if top_gap.margin is None else f" over {top_gap.seeds} paired seeds.")
    tested = [(arm, gap) for arm, gap in gaps if gap.margin is not None]
    if not tested:
        first = [str(arm) for arm in ranked if math.isclose(arm.merit, best.merit, abs_tol=1e-12)]
        lead = f"{listing(first)} {'are' if first[1:] else 'is'} ahead"
        lead = "The arms tie" if len(first) == len(ranked) else lead
        return [TOO_FEW, f"{lead}, but one seed cannot show a clear difference.", evidence]
    better = [str(arm) for arm, gap in tested if gap.is_clear and metric.merit(gap.mean) > 0]
    worse = [str(arm) for arm, gap in tested if gap.is_clear and metric.merit(gap.mean) < 0]
    level = [str(arm) for arm, gap in tested if not gap.is_clear]
    sides = {
        "Clearly above" if metric.rises else "Clearly better than": better,
        "Clearly below" if metric.rises else "Clearly worse than": worse,
        "With no clear difference from": level,
    }
    details = [evidence]
    if len(gaps) > 1:
        details += [f"{side} {baseline}: {listing(a)}." for side, a in sides.items() if a]
    beats = "is more accurate than" if metric == ACCURACY else f"has a better {metric.title} than"
    if better:
        finding = f"{top} {beats} {baseline}"
    elif not level:
        others = listing(worse) if len(worse) < 3 else f"{len(worse)} other arms"
        finding = f"{baseline} {beats} {others}"
    else:
        others = level[0] if len(level) == 1 else f"{len(level)} other arms"
        headline = (
            f"There is no clear difference in {metric.title} between {baseline} and {others}."
        )
        return [NO_DIFFERENCE, headline, *details]
    return [finding, f"{finding}.", *details]


def _runner_up(scenario: Scenario) -> Iterator[str]:
    leaders, metric = _ranked(scenario)[:2], scenario.metric
    if len(leaders) < 2 or any(arm is scenario.baseline for arm in leaders):
        return
    # This pair was picked after the fact, so its interval answers for every pair.
    gap = leaders[0].chosen.minus(leaders[1].chosen, metric.test, math.comb(len(scenario.arms), 2))
    if gap and gap.margin is not None:
        outcome = "the difference is clear" if gap.is_clear else NO_DIFFERENCE
        pair = listing(f"{arm} at {score(arm.score, metric)}" for arm in leaders)
        yield f"The top two are {pair}, and between them {outcome}: {gain(gap, metric)}."


def _guessing(scenario: Scenario) -> Iterator[str]:
    if (guess := scenario.guess) is None:
        return
    metric, ranked = scenario.metric, _ranked(scenario)
    what = "the commonest class" if metric.is_share else "the mean"
    text = f"Always guessing {what} scores {score(guess, metric)}"
    if weak := [str(arm) for arm in ranked if arm.merit <= metric.merit(guess) + 1e-12]:
        text += f", and {listing(weak)} {'do' if weak[1:] else 'does'} no better"
    yield f"{text}."


def _parts(scenario: Scenario) -> Iterator[str]:
    for parts in decompose(scenario):
        keeping, adding = (gain(parts.gains[n], scenario.metric) for n in (KEEPING, ADDING_MU))
        yield f"Keeping partial work gives {keeping}, and mu={parts.mu:g} then gives {adding}."


def _target(scenario: Scenario) -> Iterator[str]:
    if not scenario.target:
        return
    goal = wording.target(scenario.target, scenario.metric)
    unit = scenario.costs[-1 if scenario.has("fleet_seconds_to_target") else 0]
    measure = f"{unit}_to_target"

    def cost(arm: Arm) -> str:
        return wording.spent(unit, arm.chosen.mean(measure))

    if arrived := [arm for arm in scenario.arms if arm.chosen.values(measure)]:
        first = min(arrived, key=lambda arm: arm.chosen.mean(measure) or 0)
        text = f"{first} reaches {goal} in {cost(first)}"
        if gap := scenario.difference(first, measure):
            text += f", against {cost(scenario.baseline)} for {scenario.baseline}"
            if gap.margin is not None:
                text += ": a clear saving" if gap.is_clear else ": no clear difference"
        elif len(arrived) > 1:
            text += ", and no arm is quicker"
        yield f"{text}."
    short = [arm for arm in scenario.arms if wording.reach(arm.chosen).startswith("not reached")]
    if never := [str(arm) for arm in short if not arm.chosen.reached]:
        yield f"{goal} is not reached by {listing(never)}."
    if sometimes := [str(arm) for arm in short if arm.chosen.reached]:
        yield f"{goal} is reached at only some seeds by {listing(sometimes)}."


def _slow(scenario: Scenario) -> Iterator[str]:
    metric, (slow, _) = scenario.metric, group_names(scenario.metric)
    # Drawn stragglers are nobody in particular.
    arms = [arm for arm in _ranked(scenario) if not arm.chosen.settings["stragglers.share"]]
    if not (arms := [arm for arm in arms if arm.chosen.values(slow)]):
        return
    best = max(arms, key=lambda arm: metric.merit(arm.chosen.mean(slow) or 0))
    text = f"Slow users score {score(best.chosen.mean(slow), metric)} with {best}"
    if gap := scenario.difference(best, slow):
        text += f", {gain(gap, metric)} against {scenario.baseline}"
        text += ": no clear difference" if gap.margin is not None and not gap.is_clear else ""
    elif len(arms) > 1:
        text += ", and no better with any other arm"
    yield f"{text}."


def _divergence(scenario: Scenario) -> Iterator[str]:
    for arm in scenario.arms:
        if lost := arm.chosen.diverged:
            seeds = len(arm.chosen.trials)
            yield f"{arm} diverged{f' at {lost} of {seeds} seeds' if seeds > 1 else ''}."


def _privacy(scenario: Scenario) -> Iterator[str]:
    spent = [
        f"{wording.number(epsilon)} for {arm} "
        f"(delta {arm.chosen.mean('delta'):g}, {arm.chosen.noise} noise)"
        for arm in scenario.arms
        if (epsilon := arm.chosen.mean("epsilon")) is not None
    ]
    if spent:
        yield f"Epsilon is {listing(spent)}."
    if seeded := [str(arm) for arm in scenario.arms if arm.chosen.values("epsilon_if_secret")]:
        yield f"There is no privacy guarantee for {listing(seeded)}, with seeded noise."
    records = (trial.record for trial in scenario.trials if trial.record)
    if any(record.privacy and record.privacy_unverified for record in records):
        yield "Some runs' schemas and devices were never checked, so their epsilon is unproven."


def _caveats(analysis: Analysis) -> Iterator[str]:
    statuses = Counter(trial.status for trial in analysis.trials)
    del statuses["complete"]
    if analysis.is_run:
        yield from (f"The run is unfinished: {s}." for s in statuses if s != "diverged")
    elif statuses:
        which = listing(f"{amount} {status}" for status, amount in sorted(statuses.items()))
        final = "" if statuses.keys() == {"diverged"} else ", so the verdict may change"
        total = count(len(analysis.trials), "run")
        yield f"The means leave out {statuses.total()} of {total} ({which}){final}."
    records = [trial.record for trial in analysis.trials if trial.record]
    if any(trial.entry.is_tuning for trial in analysis.trials):
        yield "These are the tuning runs. Those that are to be reported have yet to run."
    if any(record.earlier_methods for record in records):
        yield "Some runs have an earlier release's adaptive mu or FedNova. New ones would differ."
    stops = any(record.stopped == "target" for record in records)
    if stops and not analysis.is_run:
        yield "Some runs stopped at the target, so compare their costs and not their scores."
