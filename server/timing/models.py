"""The timings of a new run: none, the nodes' own clocks, a modelled fleet, and drawn stragglers."""

import math
from collections.abc import Callable
from dataclasses import replace

from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.protocol.training import TrainResult, steps_per_epoch
from fedpace.common.seeding import draw
from fedpace.server.population import Population
from fedpace.server.timing.base import Timing
from fedpace.server.timing.fleet import FleetModel
from fedpace.server.trips import TripPlan, TripResult


class NodeTimes(Timing):
    """A timing that enters the nodes' own times in the ledger."""

    def __init__(self, config: Config, population: Population) -> None:
        super().__init__(config)
        self._population = population

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        return [TripResult(plan, plan.steps_allowed) for plan in plans]

    @override
    def observe(
        self, expected: TripResult, report: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        transfer, shard = None, self._population.shard_of.get(expected.plan.user)
        if reply_seconds is not None and shard and shard.info.is_device:
            transfer = round(max(0, reply_seconds - report.seconds - report.measuring_seconds), 6)
        seconds = round(report.seconds, 6)
        return replace(expected, steps=report.steps, seconds=seconds, transfer_seconds=transfer)


class Untimed(NodeTimes):
    """The timing of a run whose nodes' times say nothing about any device, so it has no clock."""

    @override
    def round_seconds(self, trips: list[TripResult]) -> None:
        return None

    @override
    def now(self, clock: float) -> None:
        return None


class WallClock(NodeTimes):
    """Real time. Each node stops its users at the deadline, if there is one."""

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        return super().plan([replace(plan, node_deadline=plan.deadline) for plan in plans])

    @override
    def exchange_seconds(self, wall_seconds: float, sizes: dict[str, tuple[int, int]]) -> float:
        return wall_seconds

    @override
    def timeout(self, work_seconds: float | None = None) -> float:
        stragglers = self._config.stragglers
        seconds = stragglers.fixed_deadline if work_seconds is None else work_seconds
        if not stragglers.deadline or seconds is None:
            return super().timeout()
        return stragglers.cut_off(seconds)


class Emulated(WallClock):
    """Real time, with nodes that imitate a fleet's devices."""

    def __init__(self, config: Config, population: Population, fleet: FleetModel) -> None:
        super().__init__(config, population)
        self._fleet = fleet

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        trips = []
        for real in super().plan(plans):
            modelled, throttle = self._fleet.trip(real.plan)
            # A trip that is never sent has nothing to measure, so it takes the model's times.
            is_sent = real.accepted and not modelled.failure
            throttled = replace(real, plan=replace(real.plan, throttle=throttle))
            trips.append(throttled if is_sent else modelled)
        return trips

    @override
    def exchange_seconds(self, wall_seconds: float, sizes: dict[str, tuple[int, int]]) -> float:
        return self._fleet.exchange_seconds(sizes)


class Simulated(Timing):
    """A fleet's virtual clock. Nobody sleeps, and the nodes' own times are not used."""

    def __init__(self, config: Config, fleet: FleetModel) -> None:
        super().__init__(config)
        self.fleet = fleet

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        return self.fleet.trips(plans)

    @override
    def exchange_seconds(self, wall_seconds: float, sizes: dict[str, tuple[int, int]]) -> float:
        return self.fleet.exchange_seconds(sizes)


StragglerDraw = Callable[[Config, list[TripPlan]], list[bool]]


class RandomStragglers(Timing):
    """Gives some users a random part of their steps, and leaves the rest to another timing."""

    def __init__(self, config: Config, inner: Timing, stragglers: StragglerDraw) -> None:
        super().__init__(config)
        self._inner, self._stragglers = inner, stragglers

    @override
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        drawn = zip(plans, self._stragglers(self._config, plans), strict=True)
        return self._inner.plan([self._limited(plan) if hit else plan for plan, hit in drawn])

    @override
    def observe(
        self, expected: TripResult, report: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        return self._inner.observe(expected, report, reply_seconds)

    @override
    def round_seconds(self, trips: list[TripResult]) -> float | None:
        return self._inner.round_seconds(trips)

    @override
    def now(self, clock: float) -> float | None:
        return self._inner.now(clock)

    @override
    def exchange_seconds(self, wall_seconds: float, sizes: dict[str, tuple[int, int]]) -> float:
        return self._inner.exchange_seconds(wall_seconds, sizes)

    def _limited(self, plan: TripPlan) -> TripPlan:
        whole_epochs = self._config.stragglers.unit == "epoch"
        unit = steps_per_epoch(plan.samples, plan.batch_size) if whole_epochs else 1
        units, rng = plan.steps_planned // unit, plan.stream(self._config.seed, "partial work")
        return replace(plan, step_limit=unit * int(rng.integers(1, units)) if units > 1 else 0)


def share_of_cohort(config: Config, plans: list[TripPlan]) -> list[bool]:
    """Draw a share of a cohort by rank, so that a larger share adds to a smaller one's users."""
    ranks = draw(config.draw_seed, "stragglers", plans[0].round, len(plans))
    count = math.floor(config.stragglers.share * len(plans) + 0.5 + 1e-9)
    return [rank < count for rank in ranks]


def share_by_id(config: Config, plans: list[TripPlan]) -> list[bool]:
    """Draw the same in order of id. Under privacy one user's size must not decide who else
    straggles, and plans come in order of size."""
    users = sorted(plan.user for plan in plans)
    drawn = dict(zip(users, share_of_cohort(config, plans), strict=True))
    return [drawn[plan.user] for plan in plans]


def chance_for_each(config: Config, plans: list[TripPlan]) -> list[bool]:
    """Draw each trip alone, where no cohort has a fixed size."""
    share = config.stragglers.share
    return [plan.stream(config.seed, "stragglers").random() < share for plan in plans]
