"""Timing by a fleet's virtual clock. Nobody sleeps, and the nodes' own times do not count."""

from dataclasses import dataclass

from fedpace.common.config import Config
from fedpace.common.protocol.training import TrainResult
from fedpace.server.storage.tables import LedgerRow
from fedpace.server.timing.base import Allotment, TripPlan, TripResult, last_awaited_arrival
from fedpace.server.timing.fleet import FleetModel


@dataclass(frozen=True)
class Modelled:
    config: Config
    fleet: FleetModel

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        return list(map(Allotment, self.fleet.trips(jobs)))

    def observe(
        self, expected: TripResult, result: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        return expected

    def round_seconds(self, ledger: list[LedgerRow]) -> float:
        return last_awaited_arrival(self.config, ledger)
