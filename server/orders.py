"""What each user of a round is asked to do, wherever its steps come from, and its ledger row."""

from dataclasses import dataclass, replace
from typing import Any

from common.config import Algorithm, Config
from common.contents import TrainResult, TrainTask
from server.fleet.clock import Trip, surplus
from server.merging import Merger
from server.planning import Job, plan_round
from server.recording import Recording
from server.roster import Roster
from server.tables import KEPT, LedgerRow, Status

NO_WORK: tuple[Status, ...] = ("late", "lost", "rejected")


@dataclass(frozen=True)
class Order:
    algorithm: Algorithm
    job: Job
    row: LedgerRow
    """Final if there is no task."""
    task: TrainTask | None = None
    timed: bool = True
    """Whether the reply's time counts, and not a modelled or recorded one."""
    on_device: bool = False

    def doing(self, steps: int, **cells: Any) -> LedgerRow:
        status: Status = "partial" if steps and self.algorithm.partial_work == "keep" else "dropped"
        status = "complete" if steps == self.job.steps_planned else status
        weight = self.job.weight(self.algorithm.weighting, steps) if status in KEPT else 0
        cells |= {"status": status, "steps_done": steps, "weight": weight}
        return self.row.model_copy(update=cells)

    def answered(self, result: TrainResult, trip_seconds: float) -> LedgerRow:
        if not self.timed:
            return self.doing(result.steps)
        rest = max(0, trip_seconds - result.seconds - result.measuring_seconds)
        transfer = round(rest, 6) if self.on_device else None
        return self.doing(result.steps, seconds=round(result.seconds, 6), transfer_seconds=transfer)

    def failed(self, status: Status, note: str) -> LedgerRow:
        nothing = {"steps_done": 0, "weight": 0, "seconds": None, "transfer_seconds": None}
        return self.row.model_copy(update=nothing | {"status": status, "note": note})

    @staticmethod
    def too_late(row: LedgerRow) -> LedgerRow:
        return row.model_copy(update={"status": "late", "weight": 0, "note": "enough had replied"})


class Dispatcher:
    def __init__(
        self,
        config: Config,
        roster: Roster,
        number: int,
        merger: Merger,
        recording: Recording | None,
    ) -> None:
        self._config, self._roster, self._number = config, roster, number
        self._merger, self._recording = merger, recording
        fleet = roster.fleet
        users = fleet.online(roster.trainable, number) if fleet else roster.trainable
        self.jobs = plan_round(config, roster.sizes, users, number)
        self.measures = not (recording or (fleet and config.fleet.clock == "virtual"))
        """Whether nodes stop by their own clocks."""

    def orders(self, bytes_down: list[int]) -> list[Order]:
        orders = [self._order(job, size) for job, size in zip(self.jobs, bytes_down, strict=True)]
        if not (self.measures or self._recording):
            rows = {position: order.row for position, order in enumerate(orders)}
            for position in surplus(rows, self._config.train.clients_per_round):
                late = Order.too_late(rows[position])
                orders[position] = replace(orders[position], row=late, task=None)
        return orders

    def patience(self, orders: list[Order]) -> float:
        stragglers = self._config.stragglers
        throttles = [order.task.throttle for order in orders if order.task and order.task.throttle]
        link = max((throttle.link_seconds(True) for throttle in throttles), default=0)
        if stragglers.deadline and self.measures:
            return stragglers.deadline + stragglers.grace + link
        return self._config.nodes.timeout + link

    def _order(self, job: Job, bytes_down: int) -> Order:
        slot, trip = self._roster.slot_of[job.user], None
        blank = LedgerRow(
            round=self._number,
            user=job.user,
            node=slot.name,
            status="lost",
            steps_planned=job.steps_planned,
        )
        order = Order(self._config.algorithm, job, blank, None, self.measures, slot.hello.is_device)
        if self._recording:
            row = self._recording.row(self._number, job)
            if row.status in NO_WORK:
                row = row.model_copy(update={"weight": 0})
            else:
                row = replace(order, row=row).doing(row.steps_done)
        elif absence := self._roster.absence(slot):
            row = order.failed(*absence)
        elif fleet := self._roster.fleet:
            sizes = bytes_down, self._merger.reply_bytes
            trip = fleet.trip(self._number, job.user, job.steps_planned, *sizes)
            is_real = self.measures and not trip.drops_out
            row = order.doing(job.steps_asked) if is_real else _modelled(order, trip)
        else:
            row = order.doing(job.steps_asked)
        # Work that is certain to be dropped is entered but not computed.
        task = self._task(job, row.steps_done, trip) if row.status in KEPT else None
        return replace(order, row=row, task=task)

    def _task(self, job: Job, steps: int, trip: Trip | None) -> TrainTask:
        config, train = self._config, self._config.train
        return TrainTask(
            model=self._roster.model,
            seed=config.seed,
            round=self._number,
            user=job.user,
            validation=config.eval.validation,
            steps=steps,
            batch_size=job.batch_size,
            lr=train.lr_in(self._number),
            mu=self._merger.mu,
            momentum=train.momentum,
            weight_decay=train.weight_decay,
            clip=train.clip,
            deadline=config.stragglers.deadline if self.measures else None,
            send_partial=config.algorithm.partial_work == "keep",
            throttle=trip.throttle if trip and self.measures else None,
            compression=config.compression,
            inexactness=config.measure.inexactness and config.evaluates(self._number),
        )


def _modelled(order: Order, trip: Trip) -> LedgerRow:
    row = order.doing(trip.steps, seconds=round(trip.seconds, 6))
    transfer = trip.throttle.link_seconds(uploads=row.status in KEPT and not trip.drops_out)
    lost = {"status": "lost", "weight": 0, "note": "the device dropped out"}
    cells = {"transfer_seconds": round(transfer, 6)}
    return row.model_copy(update=cells | lost if trip.drops_out else cells)
