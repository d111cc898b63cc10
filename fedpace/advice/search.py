"""The search: many short trials, and successive halving of the best (Jamieson and Talwalkar 2016).

Trials run in batches that depend only on earlier outcomes, and never on which ended first. So the
result is the same on any number of workers, and a search resumes by starting again from the record.
"""

from collections.abc import Callable, Iterable
from statistics import fmean

from fedpace.advice.proposals import propose
from fedpace.advice.record import Outcome
from fedpace.advice.space import FEDAVG, Candidate, Space
from fedpace.advice.trials import Trials
from fedpace.common.errors import InputError
from fedpace.studies.design import RUN_LIMIT

BATCHES, BATCH = 4, 4
# How many candidates go on to the second and the third stage, and how many methods' best do.
PROMOTED, METHODS_PROMOTED = (3, 1), (3, 2)

Among = Callable[[Candidate], bool]


def is_baseline(candidate: Candidate) -> bool:
    """Return whether the candidate is one of FedAvg's."""
    return candidate.method == FEDAVG


class Search:
    """One search. Its results can be read at any time, such as after its time has run out."""

    def __init__(self, space: Space, trials: Trials, on_batch: Callable[["Search"], None]) -> None:
        self.space, self._trials, self._on_batch = space, trials, on_batch
        self.stages: list[dict[Candidate, Outcome]] = []
        self.ranges = {
            name: range(max(a.first.start, a.limits.start), min(a.first.stop, a.limits.stop))
            for name, a in space.axes.items()
        }
        self.is_complete = False

    def run(self) -> None:
        """Search to the end."""
        self._explore()
        for promoted, methods in zip(PROMOTED, METHODS_PROMOTED, strict=True):
            ranked = self.ranked(self.is_rival)
            leaders = list({c.method: c for c in reversed(ranked)}.values())
            leaders.sort(key=ranked.index)
            chosen = [*ranked[:promoted], *leaders[:methods], *self.ranked(is_baseline)[:1]]
            self.stages.append({})
            self._try(chosen)
            self._escape_divergence(self.is_rival)
            self._escape_divergence(is_baseline)
            # A longer run often does better at a lower rate than a short one.
            is_last = len(self.stages) == len(self.space.problem.shares)
            self._climb(self.is_rival, ["lr"], (-1,) if is_last else (-1, 1))
            self._climb(is_baseline, ["lr"] if is_last else ["lr", "work"])
            self._widen()
        self.is_complete = True

    def ranked(self, among: Among, stage: int = -1) -> list[Candidate]:
        """Return a stage's candidates that finished, best first. Of equals, the earlier wins."""
        outcomes, merit = self.stages[stage], self.space.problem.merit
        finished = [c for c, outcome in outcomes.items() if outcome.status == "complete"]
        return sorted(filter(among, finished), key=lambda c: merit(outcomes[c]), reverse=True)

    def best(self, among: Among) -> tuple[Candidate, int] | None:
        """Return the best candidate of the latest stage that has one, with that stage."""
        diverged = {c for s in self.stages for c in s if s[c].status == "diverged"}
        stages = reversed(range(len(self.stages)))
        ranked = ((c, stage) for stage in stages for c in self.ranked(among, stage))
        return next((pair for pair in ranked if pair[0] not in diverged), None)

    def is_rival(self, candidate: Candidate) -> bool:
        """Return whether the candidate is anything but the baseline under another name."""
        if is_baseline(candidate):
            return False
        plain = self.space.config(candidate._replace(method=FEDAVG))
        return plain != self.space.config(candidate)

    def _explore(self) -> None:
        space = self.space
        self.stages.append({})
        first = FEDAVG if space.has_baseline else space.methods[0]
        self._try(Candidate(first, lr=step) for step in self.ranges["lr"][::2])
        for candidate, outcome in self.stages[0].items():
            # The plainest method's refusal is that of the user's own settings.
            if outcome.status == "refused" and space.can_win(candidate):
                raise InputError(outcome.reason)
        self._escape_divergence(lambda _: True)
        self._climb(lambda _: True, ["lr"])
        # If every rate diverged, the lowest is the likeliest start for the other methods.
        lr = next((c.lr for c in self.ranked(lambda _: True)), self.ranges["lr"][0])
        self._try(Candidate(method, lr=lr) for method in space.methods)
        refused = {c.method: o.reason for c, o in self.stages[0].items() if o.status == "refused"}
        if not (methods := [name for name in space.methods if name not in refused]):
            raise InputError(refused[space.methods[0]])
        for leader in self.ranked(lambda c: c.method in methods)[:1]:
            self._try(leader._replace(server=name) for name in space.servers(leader.method))
        merit, seed = space.problem.merit, space.problem.config.seed
        for batch in range(BATCHES):
            merits = {c: merit(outcome)[0] for c, outcome in self.stages[0].items()}
            self._try(propose(space, self.ranges, merits, methods, BATCH, seed * BATCHES + batch))
            self._widen()
        self._climb(self.is_rival, ["lr", "server_lr"])
        self._climb(is_baseline, list(space.axes))

    def _escape_divergence(self, among: Among) -> None:
        """While all of those candidates have diverged, lower the lowest of their rates."""
        outcomes, limits = self.stages[-1], self.space.axes["lr"].limits
        diverged = [c for c, outcome in outcomes.items() if outcome.status == "diverged"]
        for lowest in sorted(filter(among, diverged), key=lambda c: c.lr)[:1]:
            for step in range(lowest.lr - 1, limits.start - 1, -2):
                if self.ranked(among) or "lr" not in self.space.open_axes(lowest):
                    return
                self._include("lr", step)
                self._try([lowest._replace(lr=step)])

    def _include(self, axis: str, step: int) -> None:
        steps = self.ranges[axis]
        self.ranges[axis] = range(min(steps[0], step), max(steps[-1], step) + 1)

    def _widen(self) -> None:
        """Go past each edge of a range on which the best candidate lies."""
        self._climb(self.space.can_win, list(self.space.axes), only_past_edges=True)

    def _climb(
        self,
        among: Among,
        axes: list[str],
        directions: tuple[int, ...] = (-1, 1),
        *,
        only_past_edges: bool = False,
    ) -> None:
        """Try the best candidate's neighbours along those axes, until none of them is better."""
        tried_from = None
        while (best := next(iter(self.ranked(among)), None)) and best != tried_from:
            neighbours, tried_from = [], best
            for axis in (axis for axis in axes if axis in self.space.open_axes(best)):
                for direction in directions:
                    step, steps = getattr(best, axis) + direction, self.ranges[axis]
                    is_wanted = step not in steps or not only_past_edges
                    if is_wanted and step in self.space.axes[axis].limits:
                        self._include(axis, step)
                        neighbours.append(best.moved(axis, direction))
            self._try(neighbours)

    def _try(self, candidates: Iterable[Candidate]) -> None:
        """Give the candidates their outcomes in the current stage."""
        space, outcomes = self.space, self.stages[-1]
        share, first = (
            space.problem.shares[len(self.stages) - 1],
            space.problem.config.seed + RUN_LIMIT,
        )
        seeds = range(first, first + space.problem.repeats)
        configs = {
            candidate: [c for seed in seeds if (c := space.trial_config(candidate, share, seed))]
            for candidate in map(space.normalised, candidates)
            if candidate not in outcomes
        }
        found = iter(self._trials.outcomes([c for each in configs.values() for c in each]))
        new = {c: _combined([next(found) for _ in each]) for c, each in configs.items() if each}
        if new:
            outcomes |= new
            self._on_batch(self)


def _combined(outcomes: list[Outcome]) -> Outcome:
    """Return the mean over seeds. A candidate that diverged at any of them has diverged."""
    for outcome in outcomes:
        if outcome.status != "complete":
            return outcome

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    scores, losses = [each.score for each in outcomes], [each.loss for each in outcomes]
    return Outcome(status="complete", score=mean(scores), loss=mean(losses))
