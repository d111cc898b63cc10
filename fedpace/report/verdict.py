"""The report's verdict: a headline, the evidence for it, and its caveats."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fedpace.common.tasks.metrics import ACCURACY
from fedpace.report import findings, wording
from fedpace.report.wording import count, listing
from fedpace.studies.analysis import Analysis, Arm, Scenario
from fedpace.studies.intervals import Estimate

TOO_FEW = "there are too few finished seeds to compare the arms"


@dataclass(frozen=True)
class Verdict:
    """A one-line conclusion and the sentences that support or qualify it."""

    headline: str
    details: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, *self.details])


class _Conclusion(NamedTuple):
    clause: str
    """The short form, by which a study counts scenarios with the same conclusion."""
    headline: str
    evidence: list[str]


def of_study(analysis: Analysis) -> Verdict:
    """Return the verdict of the only scenario, or a count of the scenarios' conclusions."""
    caveats, total = list(_caveats(analysis)), len(analysis.scenarios)
    if total == 1:
        only = of_scenario(analysis.scenarios[0])
        return Verdict(only.headline, only.details + caveats)
    counts = Counter(_conclude(scenario).clause for scenario in analysis.scenarios)
    sentences = (
        f"In {'all' if amount == total else f'{amount} of'} {total} scenarios, {clause}."
        for clause, amount in counts.most_common()
    )
    return Verdict(" ".join(sentences), caveats)


def of_scenario(scenario: Scenario) -> Verdict:
    """Return the verdict on one scenario's arms."""
    _, headline, evidence = _conclude(scenario)
    details = findings.of_scenario(scenario, _candidates(scenario))
    return Verdict(headline, [*evidence, *details, *_privacy(scenario)])


def _candidates(scenario: Scenario) -> list[Arm]:
    """Return the arms that can win, best first.

    An arm that diverged at any seed cannot, nor can central training among several others.
    """
    arms = [arm for arm in scenario.arms if arm.score is not None and not arm.chosen.diverged]
    decentralised = [arm for arm in arms if arm.baseline_kind != "central"]
    if len(decentralised) > 1 and scenario.baseline.baseline_kind != "central":
        arms = decentralised
    return sorted(arms, key=lambda arm: arm.merit, reverse=True)


def _with_sweep(arm: Arm) -> str:
    return f"{arm}{arm.title.removeprefix(arm.name)}"


def _conclude(scenario: Scenario) -> _Conclusion:
    ranked, metric = _candidates(scenario), scenario.metric
    if not ranked:
        return _Conclusion("there is no result", f"There is no test {metric.title} to report.", [])
    if gaps := [(arm, gap) for arm in ranked if (gap := scenario.difference(arm))]:
        return _compare(scenario, ranked, gaps)
    best = ranked[0]
    scored = f"{_with_sweep(best)} has a test {metric.title} of {metric.show(best.score)}"
    if not scenario.other_arms:
        rounds = "rounds", round(best.chosen.mean("rounds") or 0)
        length = wording.cost(*(scenario.basis[:2] if scenario.basis else rounds))
        return _Conclusion(f"{best} is the only arm", f"{scored} after {length}.", [])
    if all(arm.chosen.diverged for arm in scenario.arms if arm is not best):
        clause = f"{best} is the only arm that never diverged"
        return _Conclusion(clause, f"{clause}.", [f"{scored}."])
    headline = f"There are too few results to compare any arm with {scenario.baseline}."
    return _Conclusion(TOO_FEW, headline, [f"{scored}."])


def _compare(
    scenario: Scenario, ranked: list[Arm], gaps: list[tuple[Arm, Estimate]]
) -> _Conclusion:
    baseline, metric = scenario.baseline, scenario.metric
    better = [(arm, gap) for arm, gap in gaps if gap.is_significant and metric.merit(gap.mean) > 0]
    worse = [str(arm) for arm, gap in gaps if gap.is_significant and metric.merit(gap.mean) < 0]
    similar = [str(arm) for arm, gap in gaps if gap.is_inconclusive]
    top, top_gap = (better or gaps)[0]
    seeds = f" over {top_gap.seeds} paired seeds" * (top_gap.seeds > 1)
    evidence = [
        f"Test {metric.title} is {metric.show(top.score)} for {_with_sweep(top)} and "
        f"{metric.show(baseline.score)} for {_with_sweep(baseline)}, a difference of "
        f"{wording.difference(top_gap, metric)}{seeds}."
    ]
    if not (better or worse or similar):
        tied = [str(a) for a in ranked if math.isclose(a.merit, ranked[0].merit, abs_tol=1e-12)]
        lead = f"{listing(tied)} {wording.verb('score', tied)} best"
        lead = "The arms have the same score" if len(tied) == len(ranked) else lead
        return _Conclusion(TOO_FEW, f"{lead}, but one seed is too few to be sure.", evidence)
    groups = {
        "Significantly better than": [str(arm) for arm, _ in better],
        "Significantly worse than": worse,
        "Not significantly different from": similar,
    }
    if len(gaps) > 1:
        evidence += [f"{title} {baseline}: {listing(a)}." for title, a in groups.items() if a]
    beats = "is more accurate than" if metric == ACCURACY else f"has a better {metric.title} than"
    if better or not similar:
        others = listing(worse) if 0 < len(worse) < 3 else f"{len(worse)} other arms"
        clause = f"{top} {beats} {baseline}" if better else f"{baseline} {beats} {others}"
        return _Conclusion(clause, f"{clause}.", evidence)
    others = similar[0] if len(similar) == 1 else f"{len(similar)} other arms"
    headline = (
        f"There is no significant difference in {metric.title} between {baseline} and {others}."
    )
    return _Conclusion(f"no arm is significantly better than {baseline}", headline, evidence)


def _privacy(scenario: Scenario) -> Iterator[str]:
    budgets = [
        f"epsilon {wording.number(epsilon)} for {arm} "
        f"(delta {arm.chosen.mean('delta'):g}, for {arm.chosen.relation})"
        for arm in scenario.arms
        if (epsilon := arm.chosen.mean("epsilon")) is not None
    ]
    if budgets:
        yield f"The privacy budget spent is {listing(budgets)}."
    if seeded := [str(arm) for arm in scenario.arms if arm.chosen.values("epsilon_if_secret")]:
        yield (
            f"There is no privacy guarantee for {listing(seeded)}, because anyone who knows the "
            "seed can reproduce seeded noise. For a guarantee, set privacy.noise=secret."
        )
    records = (trial.record for trial in scenario.trials if trial.record)
    if any(record.privacy and record.privacy_unverified for record in records):
        yield (
            "Some runs started before fedpace checked the dataset's schema and the fleet's "
            "devices for privacy leaks, so their epsilon is unproven."
        )


def _caveats(analysis: Analysis) -> Iterator[str]:
    statuses = Counter(trial.status for trial in analysis.trials if trial.status != "complete")
    if analysis.is_run:
        yield from (f"The run is not complete ({s})." for s in statuses if s != "diverged")
    elif statuses:
        which = listing(f"{amount} {status}" for status, amount in sorted(statuses.items()))
        final = "" if statuses.keys() == {"diverged"} else ", so the verdict may change"
        total = count(len(analysis.trials), "run")
        yield f"The means leave out {statuses.total()} of {total} ({which}){final}."
    if any(trial.entry.is_tuning for trial in analysis.trials):
        yield "These are only the tuning runs. Run the study again to get the final results."
    if earlier := dict.fromkeys(s for run in analysis.records for s in run.earlier_methods):
        lead = "This run" if analysis.is_run else "At least one run"
        yield f"{lead} comes from an earlier release, and would give other results today."
        yield from earlier
    if not analysis.is_run and any(record.stopped == "target" for record in analysis.records):
        yield "Some runs stopped on reaching the target, so compare their costs, not their scores."
