"""The advice in sentences and tables, from the finalists' runs at fresh seeds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from fedpace.advice.finalists import BASELINE, BEST, RUNNER_UP, Finalist
from fedpace.advice.methods import title_of
from fedpace.advice.problem import TUNED_KEYS
from fedpace.advice.search import Search
from fedpace.advice.space import Candidate
from fedpace.report import wording
from fedpace.report.table import Table
from fedpace.report.verdict import Verdict
from fedpace.studies.analysis import Scenario, Variant
from fedpace.studies.intervals import Estimate
from fedpace.studies.labels import value_text


def tuned_values(search: Search, candidate: Candidate) -> str:
    """Return the numbers that the search chose for a candidate, as KEY=VALUE words."""
    settings, problem = search.space.settings(candidate), search.space.problem
    keys = [key for key in TUNED_KEYS if key in settings and key not in problem.given]
    usual = {"train.clients_per_round": problem.users_at_once}
    return " ".join(f"{k}={value_text(settings[k])}" for k in keys if settings[k] != usual.get(k))


@dataclass
class Conclusion:
    """What a search and its finalists' runs come to."""

    search: Search
    finalists: dict[str, Finalist]
    scenario: Scenario | None
    """The finalists' runs, or None if there was no time for any."""
    is_cut_short: bool

    @cached_property
    def verdict(self) -> Verdict:
        """The advice in a line, with its evidence and its caveats."""
        details = [*self._evidence(), self.search.space.problem.budget_sentence, *self._caveats()]
        return Verdict(self._headline(), details)

    @property
    def rows(self) -> list[dict[str, str]]:
        """A row of text for each finalist."""
        found, metric = [], self.search.space.problem.profile.metric
        for name, finalist in self._distinct.items():
            gap, runs = self._gap(name), self._runs(name)
            lead = gap and f"{wording.signed(gap.mean, metric)} ({wording.interval(gap, metric)})"
            found.append(
                {
                    "method": finalist.title,
                    f"test {metric.title}": metric.show(runs.mean(metric.test) if runs else None),
                    "best.toml minus this (95% interval)": lead or wording.EMPTY,
                    "file": name,
                }
            )
        return found

    @property
    def methods(self) -> list[dict[str, str]]:
        """A row of text for each method, with its best trial among its longest."""
        search, problem, found = self.search, self.search.space.problem, []
        for method in dict.fromkeys(c.method for c in search.stages[0]):
            best = search.best(partial(_is_of, method))
            if best and (search.is_rival(best[0]) or best[0] == self._baseline):
                (candidate, stage), config = best, search.space.config(best[0])
                assert config
                outcome = search.stages[stage][candidate]
                row = {"method": title_of(config), "settings": tuned_values(search, candidate)}
                row["share of the budget"] = wording.share(problem.shares[stage])
                row["on validation data"] = problem.describe(outcome)
                found.append(((stage, problem.merit(outcome)), row))
        return [row for _, row in sorted(found, key=lambda pair: pair[0], reverse=True)]

    @property
    def trials(self) -> Table:
        """A row for each trial, in the order in which the search asked for them."""
        space, rows = self.search.space, []
        for share, outcomes in zip(space.problem.shares, self.search.stages, strict=False):
            for candidate, outcome in outcomes.items():
                settings, config = space.settings(candidate), space.config(candidate)
                assert config
                row = {"budget_share": share, "method": title_of(config), "status": outcome.status}
                row |= {space.problem.profile.metric.validation: outcome.score}
                row |= {"validation_loss": outcome.loss}
                rows.append(row | {key: settings.get(key) for key in TUNED_KEYS})
        return Table(rows)

    @property
    def refusals(self) -> dict[str, str | None]:
        """Why each method that could not run was refused."""
        refused = ((c, o) for c, o in self.search.stages[0].items() if o.status == "refused")
        configs = ((self.search.space.config(c), outcome) for c, outcome in refused)
        return {title_of(config): outcome.reason for config, outcome in configs if config}

    @property
    def warnings(self) -> list[str]:
        """What the finalists' runs warned of."""
        trials = self.scenario.trials if self.scenario else []
        return list(dict.fromkeys(text for t in trials if t.record for text in t.record.notes))

    @property
    def _baseline(self) -> Candidate | None:
        return self.finalists[BASELINE].candidate if BASELINE in self.finalists else None

    @cached_property
    def _distinct(self) -> dict[str, Finalist]:
        best = self.finalists[BEST]
        return {n: f for n, f in self.finalists.items() if n == BEST or f.config != best.config}

    def _runs(self, name: str) -> Variant | None:
        arms = self.scenario.arms if self.scenario else []
        return next((a.chosen for a in arms if a.name == self.finalists[name].title), None)

    def _gap(self, name: str) -> Estimate | None:
        """Return the winner's score minus another finalist's."""
        best, other = self._runs(BEST), self._runs(name)
        if name == BEST or not (best and other):
            return None
        return best.minus(other, best.metric.test, len(self._distinct) - 1)

    def _name(self, name: str) -> str:
        title = self.finalists[name].title.removesuffix(" (baseline)")
        if title.endswith(" (runner-up)"):
            return "the runner-up"
        return f"tuned {title}" if name == BASELINE else title

    def _headline(self) -> str:
        best, metric = self.finalists[BEST].title, self.search.space.problem.profile.metric
        if (runs := self._runs(BEST)) and runs.diverged:
            seeds = f"{runs.diverged} of {wording.count(len(runs.trials), 'fresh seed')}"
            return f"{best} won the search, but diverged at {seeds}. Lower its train.lr."
        gaps = {name: gap for name in self._distinct if (gap := self._gap(name)) and gap.margin}
        if len(self._distinct) > 1 and not gaps and not self._diverged():
            return (
                f"{best} did best on validation data. Too few fresh seeds have run to confirm it."
            )
        leads = {n: metric.merit(gap.mean) for n, gap in gaps.items() if gap.is_significant}
        if ahead := sorted((name for name in leads if leads[name] < 0), key=leads.__getitem__):
            return (
                f"{best} won the search, but {self._name(ahead[0])} did better at fresh seeds. Its "
                f"settings are in {ahead[0]}."
            )
        beaten, tied = list(map(self._name, leads)), [self._name(n) for n in gaps if n not in leads]
        clauses = [f"beats {wording.listing(beaten)}"] if beaten else []
        clauses += [f"cannot be told apart from {' or '.join(tied)}"] if tied else []
        return f"Use {best}." + f" It {', and '.join(clauses)}." * bool(clauses)

    def _diverged(self) -> list[str]:
        return [name for name in self._distinct if (runs := self._runs(name)) and runs.diverged]

    def _evidence(self) -> Iterator[str]:
        best, runs = self.finalists[BEST], self._runs(BEST)
        metric = self.search.space.problem.profile.metric
        if values := tuned_values(self.search, best.candidate):
            yield f"The search chose {values}."
        if runs and (score := runs.mean(metric.test)) is not None:
            seeds = wording.count(len(runs.included), "fresh seed")
            yield f"Its test {metric.title} is {metric.show(score)}, as the mean of {seeds}."
            guess = self.scenario.trivial_score if self.scenario else None
            if guess is not None and metric.reaches(guess, score):
                yield f"That is no better than a constant guess, which scores {metric.show(guess)}."
        for name in (BASELINE, RUNNER_UP):
            if name in self._distinct and (gap := self._gap(name)):
                amount = wording.difference(gap, metric)
                yield f"Its difference from {self._name(name)} is {amount}."
                if name == BASELINE and gap.is_inconclusive:
                    yield f"So {BASELINE} will do too, if you prefer the simplest method."
                if gap.seeds_needed:
                    yield f"If that difference is real, --seeds {gap.seeds_needed} may show it."

    def _caveats(self) -> Iterator[str]:
        search, best = self.search, self.finalists[BEST]
        for name in (name for name in self._diverged() if name != BEST):
            yield f"The runs of {self._name(name)} that diverged are left out of its mean."
        for axis in search.space.open_axes(best.candidate):
            title, _, limits = search.space.axes[axis]
            if getattr(best.candidate, axis) == limits[-1] and axis != "buffer":
                yield f"The best value of {title} is the largest that the search allows."
        shorter = best.candidate.moved(
            "deadline" if best.config.stragglers.deadline else "work", -1
        )
        if search.space.config(shorter) and not search.space.is_affordable(shorter):
            yield (
                "Shorter trips were not tried, as a run would have too many. To try them, set "
                "train.steps or stragglers.deadline."
            )
        if search.space.problem.chooses_by_loss:
            yield "There are few validation samples, so the search ranked its trials by their loss."
        if not search.is_complete:
            short = f", so the choice rests on trials of {wording.share(best.share)} of the budget"
            yield f"The time limit ended the search early{short * (best.share < 1)}."
        if self.is_cut_short:
            yield "The same command goes on from here."
        if best.config.privacy.clip:
            yield "The search itself is not private, so its data must be public."


def _is_of(method: str, candidate: Candidate) -> bool:
    return candidate.method == method
