"""What a synchronous round does to keep single users' work from the server, if anything."""

from dataclasses import replace

from fedpace.common.protocol.secure import FixedPoint
from fedpace.common.secure.primitives import SeededMask
from fedpace.server.algorithms.masked_sum import MaskedSum
from fedpace.server.rounds.inspection import Errand
from fedpace.server.rounds.round import Round
from fedpace.server.secure.graph import Graph
from fedpace.server.secure.session import Session, SkipError
from fedpace.server.timing.base import Failure, TripPlan, TripResult

RANGE = 16.0
WITHOUT_KEYS = Failure("lost", "its keys were not shared")


class Concealment:
    """None at all."""

    seconds = 0.0
    """Of the fleet's, so far."""

    def admitted(self, trip: TripResult) -> TripResult:
        return trip

    def prepared(self, errand: Errand) -> Errand:
        return errand

    def lift(self, clock: float) -> None:
        """Once the replies are in, at that time of the fleet's."""


class Quantised(Concealment):
    """The sum is exact whatever the masks were, so a replay needs only the same integers."""

    def __init__(self, now: Round, jobs: list[TripPlan]) -> None:
        config, privacy = now.config, now.config.privacy
        assert isinstance(now.merger, MaskedSum)
        self._now, self._sum = now, now.merger
        self._graph = Graph(config, now.number, [job.user for job in jobs])
        self._how = FixedPoint(
            weighting=config.algorithm.weighting,
            total_weight=sum(j.weight(config.algorithm.weighting, j.steps_planned) for j in jobs),
            users=len(jobs),
            range=privacy.clip or privacy.range or RANGE,
            clip=privacy.clip,
        )

    def prepared(self, errand: Errand) -> Errand:
        return _with(errand, fixed_point=self._how)

    def lift(self, clock: float) -> None:
        assert self._now.federation.replayed
        then = self._now.federation.replayed.rounds[self._now.number]
        self._enter_costs(then.secure_seconds or 0, then.key_bytes or 0)
        if len(self._sum.summed) >= self._graph.threshold:
            self._reveal([])
        elif self._sum.summed:
            self._skip(f"fewer than {self._graph.threshold} users' work came")

    def _reveal(self, masks: list[SeededMask]) -> None:
        found, books = self._sum.reveal(self._how, masks, self._graph.threshold), self._now.books
        federation = self._now.federation
        # A replay repeats what an earlier release did.
        if not (self._how.clip or (federation.replayed and federation.rules.algorithm < 3)):
            self._sum.check_range(self._how, found)
        books.totals |= {"train_loss": found.loss}

    def _skip(self, reason: str) -> None:
        self._now.books.reject_all(reason)
        self._now.books.notes.append(f"Secure aggregation skipped a round: {reason}.")

    def _enter_costs(self, seconds: float, size: int) -> None:
        self.seconds = round(seconds, 6)
        self._now.books.totals["key_bytes"] = size
        if self._now.federation.has_clock or self.seconds:
            self._now.books.totals["secure_seconds"] = self.seconds


class Masked(Quantised):
    def __init__(self, now: Round, jobs: list[TripPlan]) -> None:
        super().__init__(now, jobs)
        self._session = Session(now, self._graph)
        self.seconds = self._session.stages.seconds

    def admitted(self, trip: TripResult) -> TripResult:
        has_keys = self._session.masks(trip.job.user) is not None
        return trip if has_keys or trip.failure else trip.failed(WITHOUT_KEYS)

    def prepared(self, errand: Errand) -> Errand:
        return _with(errand, fixed_point=self._how, masks=self._session.masks(errand.task.user))

    def lift(self, clock: float) -> None:
        now, stages = self._now, self._session.stages
        trace = now.federation.fleet.trace if now.federation.fleet else None
        # One who is late is still at work, and one whose work was dropped can answer.
        present = {
            row.user
            for row in now.books.rows
            if row.status not in ("late", "lost") and (not trace or trace.stays(row.user, clock))
        }
        try:
            if summed := {work.user for work in self._sum.summed}:
                now.roster.look_around()
                self._reveal(self._session.unmask(summed, present))
        except SkipError as skip:
            self._skip(str(skip))
        self._enter_costs(stages.seconds, stages.bytes)


def concealment(now: Round, jobs: list[TripPlan]) -> Concealment:
    if not (now.config.privacy.secure_aggregation and jobs):
        return Concealment()
    return (Quantised if now.federation.replayed else Masked)(now, jobs)


def _with(errand: Errand, **fields: object) -> Errand:
    task = errand.task.model_copy(update=fields)
    request = errand.request._replace(question=replace(errand.request.question, content=task))
    return errand._replace(task=task, request=request)
