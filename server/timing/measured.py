"""Timing by the nodes' own clocks."""

from dataclasses import dataclass

from fedpace.common.config import Config
from fedpace.common.protocol.training import TrainResult
from fedpace.server.population import Population
from fedpace.server.storage.tables import LedgerRow
from fedpace.server.timing.base import Allotment, TripPlan, TripResult, last_awaited_arrival
from fedpace.server.timing.fleet import FleetModel


def is_measured(config: Config, population: Population) -> bool:
    """Whether the nodes' own times say how long devices take."""
    if config.fleet.is_virtual or config.stragglers.share:
        return False
    return bool(config.stragglers.deadline or config.fleet.members or population.on_real_devices)


@dataclass(frozen=True)
class Measured:
    """Each user is asked for all of its steps, and stops at the deadline if there is one."""

    config: Config
    population: Population

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        deadline = self.config.stragglers.deadline
        return [Allotment(TripResult(job, job.steps_planned), deadline) for job in jobs]

    def observe(
        self, expected: TripResult, result: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        transfer = None
        if reply_seconds is not None and self.population.slot_of[expected.job.user].hello.is_device:
            transfer = round(max(0, reply_seconds - result.seconds - result.measuring_seconds), 6)
        return TripResult(expected.job, result.steps, round(result.seconds, 6), transfer)

    def round_seconds(self, ledger: list[LedgerRow]) -> float | None:
        timed = is_measured(self.config, self.population)
        return last_awaited_arrival(self.config, ledger) if timed else None


@dataclass(frozen=True)
class Enforced(Measured):
    """The nodes imitate a fleet's devices. One that drops out has nothing to measure."""

    fleet: FleetModel

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        allotments = []
        for measured in super().allot(jobs):
            trip, throttle = self.fleet.trip(measured.expected.job)
            allotments.append(
                Allotment(trip) if trip.failure else measured._replace(throttle=throttle)
            )
        return allotments
