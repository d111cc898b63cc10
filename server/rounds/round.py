"""The server during one round, on any schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedpace.common.model.weights import Vector, Weights
from fedpace.common.objective import PREVIOUS_MODEL
from fedpace.common.protocol.messages import Padding, Request
from fedpace.common.protocol.training import TrainRequest, padded_rows
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.codecs import Codec
from fedpace.server.algorithms.base import AlgorithmPart
from fedpace.server.algorithms.pipeline import AlgorithmPipeline
from fedpace.server.federation import Federation
from fedpace.server.ledger import LedgerBuilder, RoundResult
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.rounds.planning import Planning
from fedpace.server.rounds.probes import Prober
from fedpace.server.rounds.selection import SelectionContext
from fedpace.server.rounds.validation import validate_response
from fedpace.server.selection.base import Selector
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import SpillBuffer
from fedpace.server.trips import TripPlan, TripResult


@dataclass(frozen=True)
class Parts:
    """The parts of which a run's rounds are made, as `assembly.py` chose them."""

    federation: Federation
    selector: Selector
    selection: Callable[[Federation, Selector, ServerState], SelectionContext]
    planning: Callable[[Federation, ServerState], Planning]
    algorithm: dict[str, AlgorithmPart]
    codec: type[Codec]
    aggregator: Callable[["Round"], Aggregator]
    prober: Prober


class RoundTimes(NamedTuple):
    """How long a round took on the run's clock."""

    seconds: float | None = None
    """The whole round, or None if there is no clock."""
    selecting: float = 0
    """The part that passed before users started."""
    waited: float = math.inf
    """How long the server then waited for them."""


class Round:
    """One round's steps. It leaves the state that it starts from as it was, so a round can be run
    again. Making one sends nothing."""

    def __init__(self, parts: Parts, state: ServerState) -> None:
        federation, config = parts.federation, parts.federation.config
        self._parts, self.federation, self.config = parts, federation, config
        self.state, self.number = state, state.round + 1
        self.spill = SpillBuffer(federation.home.folder.parent)
        self.client_states = federation.client_states(state)
        self.stores = self.client_states.stores
        self.codec = parts.codec(config, federation.population.view, state.weights)
        self.pipeline = AlgorithmPipeline(
            parts.algorithm, config, federation.population, state, self.stores, self.codec.vector
        )
        self.mu = self.pipeline.mu()
        self.aggregator = parts.aggregator(self)
        self.selection = parts.selection(federation, parts.selector, state)
        self.planning = parts.planning(federation, state)
        self._codecs = {1.0: self.codec}
        self.ledger = LedgerBuilder(config, federation.population, self.number)
        self._next = replace(state, round=self.number)

    def traffic(self, width: float, correction: Vector | None) -> tuple[int, int]:
        """Return the bytes that a user downloads, with any correction, and that it uploads."""
        if width not in self._codecs and (submodels := self.federation.submodels):
            self._codecs[width] = self.codec.narrowed(submodels.leading(width), self.state.weights)
        codec = self._codecs[width]
        extra = 0 if correction is None else correction.itemsize * codec.vector.size
        return codec.bytes_down + extra, codec.bytes_up

    def failed_if_absent(self, trip: TripResult) -> TripResult:
        """Return an expected trip, as failed if its node cannot be asked."""
        absence = self.federation.nodes.absence(self.federation.population.shard_of[trip.plan.user])
        return trip.failed(absence) if absence else trip

    def request(
        self, trip: TripResult, weights: Weights, mu: float, correction: Vector | None = None
    ) -> NodeRequest:
        """Return the request for an expected trip."""
        plan, config = trip.plan, self.config
        content, state = self.train_request(plan, trip.steps, mu), self.client_states.get(plan.user)
        part = self.federation.submodels.slice_of(plan) if self.federation.submodels else None
        if part and config.compression.error_feedback:
            channels = [list(map(int, units)) for units in part.channels]
            content = content.model_copy(update={"channels": channels})
        request = Request(content, weights, correction, client_state=state)
        link = plan.throttle.link_seconds(True) if plan.throttle else 0
        limit = plan.node_deadline and config.stragglers.cut_off(plan.node_deadline)
        shard = self.federation.population.shard_of[plan.user]
        return NodeRequest(shard, request, link + (limit or config.nodes.timeout), part=part)

    def train_request(self, plan: TripPlan, steps: int, mu: float) -> TrainRequest:
        """Return what a node is told of a trip."""
        config, train, population = self.config, self.config.train, self.federation.population
        # The round in which an asynchronous trip will end is not known yet.
        may_be_evaluated = config.algorithm.is_asynchronous or config.evaluates(plan.round)
        return TrainRequest.of(
            config,
            population.spec.at(plan.width),
            round=plan.round,
            user=plan.user,
            repeat=plan.repeat,
            steps=steps,
            batch_size=plan.batch_size,
            lr=train.lr_in(plan.round),
            mu=mu,
            deadline=plan.node_deadline,
            send_partial=plan.keeps_partial,
            throttle=plan.throttle,
            class_weights=population.class_weights,
            compression=config.compression,
            inexactness=config.measure.inexactness and may_be_evaluated,
            loss_rms=bool(self._parts.selector.wants_loss_rms),
            padding=Padding(
                lanes=population.lanes, rows=padded_rows(train.batch_size, plan.samples)
            ),
            fixed_point=plan.fixed_point,
            masks=plan.masks,
            dp_sgd=plan.dp_sgd,
            step_cost=plan.cost,
            fault=plan.fault,
            keeps_previous=PREVIOUS_MODEL in self.client_states.names,
            stored=self.client_states.on_node([plan.user]) if population.keeps_state else None,
        )

    def validate_one(self, expected: TripResult, request: NodeRequest, reply: Reply) -> TripResult:
        """Return how a trip went, given its reply."""
        return validate_response(self.federation, self.codec, expected, request, reply)

    def add(self, trip: TripResult) -> None:
        """Enter a trip, and aggregate its update if it is accepted. Both go by the one result, so
        the ledger is always true of the model."""
        self.ledger.add(trip)
        if trip.accepted:
            assert trip.update
            work = replace(trip.update.work, staleness=self.number - trip.plan.round)
            self.aggregator.add(replace(trip.update, work=work))
            version = trip.report.state_version if trip.report else None
            self.client_states.put(work.user, trip.update.client_state, version)

    def step(self, times: RoundTimes) -> None:
        """Move the model by the aggregate, unless the run's time ends before the round does."""
        seconds, selecting, waited = times
        state, budget = self._next, self.config.stop.fleet_seconds or math.inf
        left = round(budget - state.clock, 6)
        if seconds is not None and seconds > left:
            self.ledger.cut_off(round(state.clock + left, 6))
            seconds, selecting = left, min(left, selecting)
        else:
            selector, seen = self.selection.record(self.ledger.trips, waited)
            if aggregate := self.aggregator.result():
                state = replace(state, weights=self.codec.apply(aggregate, self.pipeline.step))
            # A secure sum that stays masked rejects updates that had been accepted.
            if not self.config.algorithm.is_asynchronous:
                self.client_states.undo({t.plan.user for t in self.ledger.trips if not t.accepted})
            parts = state.parts | selector | self.stores.snapshot() | self.pipeline.snapshot()
            parts |= self.planning.record(self.ledger.trips)
            state = replace(state, parts=parts, seen=seen, node_states=self.client_states.versions)
        # Also if the round was cut off, since the sites have spent their steps.
        if remembered := self.aggregator.snapshot():
            state = replace(state, parts=state.parts | remembered)
        if seconds == left:
            state = replace(state, stopping=state.stopping._replace(stopped="time"))
        self._next = replace(state, clock=round(state.clock + (seconds or 0), 6))
        self.ledger.totals |= {"fleet_seconds": seconds, "selection_seconds": selecting or None}

    def probe(self) -> None:
        """Let the algorithm's parts observe the losses that they want of a new model."""
        if self._next.weights is self.state.weights or not (wanted := self.pipeline.probes()):
            return
        self._next, observation = self._parts.prober.probe(self._next, wanted)
        if observation:
            self.pipeline.observe(observation.losses)
            self._next = replace(self._next, parts=self._next.parts | self.pipeline.snapshot())
            self.ledger.totals["panel_loss"] = next(iter(observation.losses.values()))
            if observation.round != self.number:
                self.ledger.totals["panel_round"] = observation.round

    def record(self) -> tuple[ServerState, RoundResult]:
        """Return the next state, and the round's rows and totals."""
        probed, state = self.selection.probed, self._next
        self.ledger.totals |= {"mu": self.mu, "polled": probed or None}
        result = self.ledger.result(probed * self.codec.bytes_down)
        is_useful = any(row.weight for row in result.ledger)
        faulty_rounds = 0 if is_useful else state.faulty_rounds + bool(result.faults)
        rows = state.ledger_rows + len(result.ledger)
        return replace(state, faulty_rounds=faulty_rounds, ledger_rows=rows), result
