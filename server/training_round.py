"""One round of training: the tasks that go out, and the verdict on each reply."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, Message

from common.config import Config
from common.contents import TrainResult, TrainTask
from common.messages import NODE_UNAVAILABLE, TRAIN, pack, to_weights, unpack, weights_in
from common.weights import Weights, all_finite, layout
from server.aggregation import OrderedMean
from server.courier import reason_for
from server.planning import Job, plan_round
from server.recording import Recording
from server.roster import Roster
from server.tables import LedgerRow, Status

NOT_FINITE = "the reply has NaN or infinite values"
NO_REPLY: tuple[Status, ...] = ("late", "lost")


@dataclass(frozen=True)
class Outcome:
    weights: Weights | None
    """None if nothing was usable."""
    ledger: list[LedgerRow]
    train_loss: float | None
    faults: list[str]
    """Why replies were errors or were rejected."""


class TrainingRound:
    def __init__(
        self,
        config: Config,
        roster: Roster,
        number: int,
        arrays: ArrayRecord,
        recording: Recording | None,
    ) -> None:
        self._config, self._roster, self._number = config, roster, number
        self._jobs = plan_round(config, roster.sizes, roster.trainable, number)
        self._recorded = [recording.row(number, job) for job in self._jobs] if recording else []
        self._deadline = None if recording else config.stragglers.deadline
        weights = to_weights(arrays)
        self._layout, self._mean = layout(weights), OrderedMean(weights)
        self._rows: dict[int, LedgerRow] = {}
        self._losses: dict[int, float] = {}
        self._faults: list[str] = []
        self._asked: dict[str, tuple[int, int]] = {}
        self.messages: list[Message] = []
        for position, job in enumerate(self._jobs):
            self._dispatch(position, job, arrays)

    def collect(self, replies: Iterable[Message]) -> Outcome:
        for reply in replies:
            # The round is part of the key, so a reply to an earlier round matches nothing.
            if asked := self._asked.pop(reply.metadata.group_id, None):
                self._judge(reply, *asked)
        for position, _ in self._asked.values():
            self._enter(position, "late", note="no reply before the cut-off")
        ledger = [self._rows[position] for position in range(len(self._jobs))]
        total = sum(row.weight for row in ledger)
        loss_sum = math.fsum(loss * ledger[i].weight for i, loss in self._losses.items())
        train_loss = loss_sum / total if total else None
        return Outcome(self._mean.result(), ledger, train_loss, self._faults)

    def _dispatch(self, position: int, job: Job, arrays: ArrayRecord) -> None:
        config, slot, steps = self._config, self._roster.slot_of[job.user], job.steps_asked
        absence = self._roster.absence(slot)
        if self._recorded:
            row = self._recorded[position]
            steps = row.steps_done
            if row.status in (*NO_REPLY, "rejected"):
                absence = row.status, row.note
        if absence:
            self._enter(position, absence[0], note=absence[1])
        elif self._status(job, steps) == "dropped":
            # Work that is certain to be dropped is entered but not computed.
            self._enter(position, "dropped", steps_done=steps)
        else:
            task = TrainTask(
                model=self._roster.model,
                seed=config.seed,
                round=self._number,
                user=job.user,
                validation=config.eval.validation,
                steps=steps,
                batch_size=job.batch_size,
                lr=config.train.lr,
                mu=config.algorithm.mu,
                deadline=self._deadline,
            )
            key = f"{self._number}.{position}"
            self._asked[key] = position, steps
            assert slot.node is not None
            self.messages.append(Message(pack(task, arrays), slot.node, TRAIN, group_id=key))

    def _judge(self, reply: Message, position: int, asked: int) -> None:
        if reply.has_error():
            if reply.error.code != NODE_UNAVAILABLE:
                self._faults.append(reason_for(reply))
            self._enter(position, "lost", note=reason_for(reply))
            return
        try:
            result, weights = unpack(reply, TrainResult), weights_in(reply)
        except ValueError:
            flaw: str | None = "the reply is malformed"
        else:
            flaw = self._flaw(result, weights, asked)
        if flaw:
            self._faults.append(flaw)
            self._enter(position, "rejected", note=flaw)
            return
        job, done = self._jobs[position], result.steps
        status = self._status(job, done)
        weight = 0 if status == "dropped" else job.weight(self._config.algorithm.weighting, done)
        self._losses[position] = result.loss
        seconds = round(result.seconds, 6)
        self._enter(position, status, weights, steps_done=done, weight=weight, seconds=seconds)

    def _flaw(self, result: TrainResult, weights: Weights, asked: int) -> str | None:
        if not (0 if self._deadline else asked) <= result.steps <= asked:
            return "the reply's step count is not one that was asked for"
        if not 0 <= result.seconds < math.inf:
            return "the reply's time is impossible"
        if layout(weights) != self._layout:
            return "the reply's weights have the wrong shapes or types"
        usable = math.isfinite(result.loss) and all_finite(weights)
        return None if usable else NOT_FINITE

    def _status(self, job: Job, steps: int) -> Status:
        if steps == job.steps_planned:
            return "complete"
        return "partial" if steps and self._config.algorithm.partial_work == "keep" else "dropped"

    def _enter(
        self, position: int, status: Status, weights: Weights | None = None, **cells: Any
    ) -> None:
        job = self._jobs[position]
        cells["node"] = self._roster.slot_of[job.user].name
        if self._recorded:
            cells |= self._recorded[position].model_dump(include={"node", "seconds"})
        row = self._rows[position] = LedgerRow(
            round=self._number,
            user=job.user,
            status=status,
            steps_planned=job.steps_planned,
            **cells,
        )
        self._mean.add(position, weights or [], row.weight)
