"""Timing by lot: a share of each cohort does only a part of its steps."""

import math

from fedpace.common.protocol.training import steps_per_epoch
from fedpace.server.draws import draw
from fedpace.server.storage.tables import LedgerRow
from fedpace.server.timing.base import Allotment, TripPlan, TripResult
from fedpace.server.timing.measured import Measured


class Drawn(Measured):
    """The nodes' times are entered in the ledger, and say nothing of a slow device."""

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        # Ranks rather than a draw of k, so that a larger share adds stragglers to a smaller one's.
        ranks = draw(self.config, "stragglers", jobs[0].round, len(jobs))
        stragglers = math.floor(self.config.stragglers.share * len(jobs) + 0.5 + 1e-9)
        return [
            Allotment(
                TripResult(job, self._part_of(job) if rank < stragglers else job.steps_planned)
            )
            for job, rank in zip(jobs, ranks, strict=True)
        ]

    def round_seconds(self, ledger: list[LedgerRow]) -> None:
        return None

    def _part_of(self, job: TripPlan) -> int:
        whole_epochs = self.config.stragglers.unit == "epoch"
        unit = steps_per_epoch(job.samples, job.batch_size) if whole_epochs else 1
        units = job.steps_planned // unit
        rng = job.stream(self.config.seed, "partial work")
        return unit * int(rng.integers(1, units)) if units > 1 else 0


class DrawnById(Drawn):
    """Jobs come by size, and under privacy one user's size must not decide who else straggles."""

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        by_id = sorted(jobs, key=lambda job: job.user)
        allotted = dict(zip(by_id, super().allot(by_id), strict=True))
        return [allotted[job] for job in jobs]


class DrawnSingly(Drawn):
    """Where there are no cohorts, the share is each trip's chance."""

    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        seed, share = self.config.seed, self.config.stragglers.share
        return [
            Allotment(TripResult(job, self._part_of(job) if lot < share else job.steps_planned))
            for job in jobs
            for lot in [job.stream(seed, "stragglers").random()]
        ]
