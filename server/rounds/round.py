"""The server during one round, on any schedule: it sends work out, takes it in and steps."""

import math
from dataclasses import replace

from fedpace.common.model.weights import Vector, Weights
from fedpace.common.protocol.messages import Padding, Request
from fedpace.common.protocol.training import TrainRequest, padded_rows
from fedpace.server.algorithms.buffer import Buffer
from fedpace.server.algorithms.masked_sum import MaskedSum
from fedpace.server.algorithms.merging import Merger
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.rounds.adapting import adapted
from fedpace.server.rounds.choosing import Choosing
from fedpace.server.rounds.client_state import Lockers
from fedpace.server.rounds.inspection import Errand, Inspector, Returned
from fedpace.server.rounds.ledger import LedgerBuilder, Training
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import Shelves
from fedpace.server.timing.base import Allotment, Failure, TripResult

_ABSENCES = {
    "vacant": Failure("lost", "the node is not connected"),
    "busy": Failure("late", "the node is busy with an earlier round"),
}


class Round:
    """It leaves the state that it starts from as it was, so a round can be played again."""

    def __init__(self, federation: Federation, state: ServerState, roster: NodeRegistry) -> None:
        self.federation, self.state, self.roster = federation, state, roster
        self.config, self.number = federation.config, state.round + 1
        kind = Buffer if self.config.algorithm.is_asynchronous else Merger
        kind = MaskedSum if self.config.privacy.secure_aggregation else kind
        self.merger = kind(federation.algorithm, state)
        self.choosing = Choosing(federation, state, roster)
        self.shelves = Shelves(federation.algorithm.user_states, state)
        self.lockers = Lockers(federation, self.shelves)
        self.inspector = Inspector(federation, self.merger, self.lockers)
        self.books = LedgerBuilder(federation, self.number)

    def unless_absent(self, trip: TripResult) -> TripResult:
        absence = self.roster.absence(self.federation.population.slot_of[trip.job.user])
        return trip.failed(_ABSENCES[absence]) if absence else trip

    def errand(
        self, allotment: Allotment, weights: Weights, mu: float, correction: Vector | None
    ) -> Errand:
        task = self.task(allotment, mu)
        question = Request(task, weights, correction, client_state=self.lockers.of(task.user))
        request = NodeRequest(self.federation.population.slot_of[task.user], question)
        link = task.throttle.link_seconds(True) if task.throttle else 0
        grace, timeout = self.config.stragglers.grace, self.config.nodes.timeout
        patience = link + (task.deadline + grace if task.deadline else timeout)
        return Errand(allotment.expected, task, request, patience)

    def take(self, returned: Returned) -> bool:
        """Whether it counts. Its row is final first, so the ledger is true of the model."""
        if work := self.books.enter(returned):
            self.merger.add(work, returned.arrays, returned.start)
            self.lockers.put(work.user, returned.client_state)
        return work is not None

    def close(
        self, seconds: float | None, selecting: float = 0, waited: float = math.inf
    ) -> tuple[ServerState, Training]:
        """Takes the round's fleet time, of which `selecting` passed before users set out, and
        `waited` after. If the run's time ends first, the model stays as it was at that moment."""
        state, polled, loss = self.state, self.choosing.polled, None
        left = round((self.config.stop.fleet_seconds or math.inf) - state.clock, 6)
        if seconds is not None and seconds > left:
            self.books.void(round(state.clock + left, 6))
            seconds, selecting = left, min(left, selecting)
        else:
            weights, parts = self.merger.finish()
            selector, seen = self.choosing.close(self.books.entries, waited)
            parts = state.parts | parts | selector | self.shelves.snapshot()
            state = replace(state, weights=weights, parts=parts, seen=seen)
            if weights is not self.state.weights:
                state, loss = adapted(self.federation, state, self.roster, self.number)
        costs = {"fleet_seconds": seconds, "selection_seconds": selecting or None}
        metrics = {"mu": self.merger.mu, "panel_loss": loss, "polled": polled or None} | costs
        known = {name: value for name, value in metrics.items() if value is not None}
        training = self.books.close(known, polled * self.merger.model_bytes)
        after = replace(
            state,
            round=self.number,
            clock=round(state.clock + (seconds or 0), 6),
            watch=state.watch._replace(stopped="time") if seconds == left else state.watch,
            faulty_rounds=0 if training.kept_any else state.faulty_rounds + bool(training.faults),
            ledger_rows=state.ledger_rows + len(training.ledger),
        )
        return after, training

    def task(self, allotment: Allotment, mu: float) -> TrainRequest:
        config, train, job = self.config, self.config.train, allotment.expected.job
        population = self.federation.population
        # Which round an asynchronous trip will end in is not known yet.
        may_be_evaluated = config.algorithm.is_asynchronous or config.evaluates(job.round)
        return TrainRequest.of(
            config,
            population.use,
            round=job.round,
            user=job.user,
            repeat=job.repeat,
            steps=allotment.expected.steps,
            batch_size=job.batch_size,
            lr=train.lr_in(job.round),
            mu=mu,
            deadline=allotment.deadline,
            send_partial=config.algorithm.partial_work == "keep",
            throttle=allotment.throttle,
            class_weights=population.class_weights,
            compression=config.compression,
            inexactness=config.measure.inexactness and may_be_evaluated,
            loss_rms=bool(self.federation.selector.wants_loss_rms),
            padding=Padding(
                lanes=population.lanes, rows=padded_rows(train.batch_size, job.samples)
            ),
        )
