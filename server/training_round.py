"""One round of training: the tasks that go out, and the verdict on each reply."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message

from common.contents import TrainResult
from common.messages import NODE_UNAVAILABLE, TRAIN, pack, to_record, to_weights, unpack, weights_in
from common.weights import Weights
from server.aggregation import InOrder
from server.algorithms.chain import Chain
from server.algorithms.part import Work, effective_steps
from server.courier import reason_for
from server.fleet.clock import round_seconds, surplus
from server.merging import NOT_FINITE, FlawError, Merger
from server.orders import Dispatcher, Order
from server.recording import Recording
from server.roster import Roster
from server.tables import KEPT, LedgerRow


@dataclass(frozen=True)
class Outcome:
    arrays: ArrayRecord | None
    """None if the model stays as it was."""
    ledger: list[LedgerRow]
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    faults: list[str]
    """Why replies were errors or were rejected."""


class TrainingRound:
    def __init__(
        self,
        chain: Chain,
        roster: Roster,
        number: int,
        arrays: ArrayRecord,
        recording: Recording | None,
    ) -> None:
        config = self._config = chain.config
        self._roster, self._number, self._recording = roster, number, recording
        weights = to_weights(arrays)
        self._merger = Merger(chain, number, weights)
        self._queue = InOrder(self._merger.add)
        dispatcher = Dispatcher(config, roster, number, self._merger, recording)
        # Who came first is known only once all have come, unless the clock is virtual.
        self._holding = bool(config.fleet.over_selection) and dispatcher.measures
        self._held: dict[int, tuple[Work, Weights] | None] = {}
        self._rows: dict[int, LedgerRow] = {}
        self._results: dict[int, TrainResult] = {}
        self._faults: list[str] = []
        self._asked: dict[str, int] = {}
        corrections = [chain.correction(job.user) for job in dispatcher.jobs]
        size = sum(array.nbytes for array in weights)
        self._bytes_down = [size + (0 if c is None else c.nbytes) for c in corrections]
        self._orders = dispatcher.orders(self._bytes_down)
        self.patience = dispatcher.patience(self._orders)
        self.messages: list[Message] = []
        for position, order in enumerate(self._orders):
            correction, node = corrections[position], roster.slot_of[order.job.user].node
            corrections[position] = None
            if order.task is None or node is None:
                self._enter(position, order.row)
                continue
            content = pack(order.task, arrays)
            if correction is not None:
                content["correction"] = to_record([correction])
            # The round is part of the key, so a reply to an earlier round matches nothing.
            self._asked[key := f"{number}.{position}"] = position
            self.messages.append(Message(content, node, TRAIN, group_id=key))

    def collect(self, replies: Iterable[Message]) -> Outcome:
        start = time.monotonic()
        free_since: dict[str, float] = defaultdict(lambda: start)
        for reply in replies:
            if (position := self._asked.pop(reply.metadata.group_id, None)) is not None:
                # A node takes its users in turn, so each one's trip began when the last ended.
                node, now = self._orders[position].row.node, time.monotonic()
                self._judge(reply, position, now - free_since[node])
                free_since[node] = now
        for position in self._asked.values():
            self._enter(
                position, self._orders[position].failed("late", "no reply before the cut-off")
            )
        for position in surplus(self._rows, self._config.train.clients_per_round):
            self._rows[position], self._held[position] = Order.too_late(self._rows[position]), None
        for position in list(self._held):
            self._queue.put(position, self._held.pop(position))
        ledger = [self._rows[position] for position in range(len(self._orders))]
        weights = self._merger.result()
        arrays = None if weights is None else to_record(weights)
        return Outcome(arrays, ledger, self._metrics(ledger), self._faults)

    def _judge(self, reply: Message, position: int, trip_seconds: float) -> None:
        order = self._orders[position]
        if reply.has_error():
            if reply.error.code != NODE_UNAVAILABLE:
                self._faults.append(reason_for(reply))
            self._enter(position, order.failed("lost", reason_for(reply)))
            return
        try:
            result, arrays = _read(reply, order)
            row = order.answered(result, trip_seconds)
            arrays = self._merger.read(arrays) if row.weight else []
        except FlawError as flaw:
            self._faults.append(str(flaw))
            self._enter(position, order.failed("rejected", str(flaw)))
            return
        assert order.task
        self._results[position], task = result, order.task
        reach = effective_steps(result.steps, task.lr, task.mu, task.momentum)
        work = Work(row.user, order.job.samples, result.steps, reach, row.weight, result.loss)
        self._enter(position, row, (work, arrays) if row.weight else None)

    def _enter(
        self, position: int, row: LedgerRow, item: tuple[Work, Weights] | None = None
    ) -> None:
        self._rows[position] = row
        if self._holding:
            self._held[position] = item
        else:
            self._queue.put(position, item)

    def _metrics(self, ledger: list[LedgerRow]) -> dict[str, float]:
        config = self._config
        reached = (row.status != "lost" or row.seconds is not None for row in ledger)
        uploads = sum(row.status in (*KEPT, "rejected") for row in ledger)
        metrics = {
            "mu": self._merger.mu,
            "bytes_down": sum(
                size * got for size, got in zip(self._bytes_down, reached, strict=True)
            ),
            "bytes_up": self._merger.reply_bytes * uploads,
        }
        kept = [(row.weight, self._results[i]) for i, row in enumerate(ledger) if row.weight]
        if kept:
            total = sum(weight for weight, _ in kept)
            metrics["train_loss"] = math.fsum(w * result.loss for w, result in kept) / total
        if ratios := [result.inexactness for _, result in kept if result.inexactness is not None]:
            metrics["inexactness"] = math.fsum(ratios) / len(ratios)
        seconds = None
        if self._recording:
            seconds = self._recording.rounds[self._number].fleet_seconds
        elif (
            config.fleet.devices
            or config.stragglers.deadline
            or (self._roster.all_devices() and not config.stragglers.share)
        ):
            seconds = round_seconds(config, ledger)
        return metrics if seconds is None else metrics | {"fleet_seconds": seconds}


def _read(reply: Message, order: Order) -> tuple[TrainResult, Weights]:
    assert order.task
    try:
        result, arrays = unpack(reply, TrainResult), weights_in(reply)
    except ValueError as error:
        raise FlawError("the reply is malformed") from error
    if not (0 if order.task.deadline else order.task.steps) <= result.steps <= order.task.steps:
        raise FlawError("the reply's step count is not one that was asked for")
    if not all(0 <= seconds < math.inf for seconds in (result.seconds, result.measuring_seconds)):
        raise FlawError("the reply's time is impossible")
    if not math.isfinite(result.loss):
        raise FlawError(NOT_FINITE)
    return result, arrays
