"""For training that no device does."""

from dataclasses import replace

from fedpace.common.protocol.training import TrainResult
from fedpace.server.storage.tables import LedgerRow
from fedpace.server.timing.base import Allotment, TripPlan, TripResult


class Untimed:
    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        return [Allotment(TripResult(job, job.steps_planned)) for job in jobs]

    def observe(
        self, expected: TripResult, result: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        return replace(expected, seconds=round(result.seconds, 6))

    def round_seconds(self, ledger: list[LedgerRow]) -> None:
        return None
