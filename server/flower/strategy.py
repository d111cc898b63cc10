"""The algorithms as Flower strategies, for a ServerApp of one's own."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.console import WarningLog, err
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import BuildOptions, ModelMaker
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.model.partition import Frozen
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.flower_records import response_in, to_record, to_weights
from fedpace.common.protocol.handshake import Terms
from fedpace.common.protocol.messages import TIMED_OUT
from fedpace.server import assembly
from fedpace.server.flower.transport import GridTransport
from fedpace.server.ledger import Evaluation, RoundResult
from fedpace.server.local_training import settled
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.nodes.enrolment import Enrolment
from fedpace.server.nodes.lobby import Lobby
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest, Query
from fedpace.server.population import Population
from fedpace.server.privacy.checks import check_leaks
from fedpace.server.privacy.guarantees import guarantee_for
from fedpace.server.rounds.evaluation import evaluate as evaluate_on_nodes
from fedpace.server.rounds.round import Parts
from fedpace.server.run.checks import check_settings
from fedpace.server.schedules.base import Schedule
from fedpace.server.schedules.synchronous import CohortRound
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import files_of, keep_only
from fedpace.server.storage.client_states import StateHome
from fedpace.server.storage.run_record import RunRecord

_HOOKS = "configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate"
EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


@dataclass(frozen=True, kw_only=True)
class TrainingOutcome(RoundResult):
    """A round's result with its new model."""

    arrays: ArrayRecord | None
    """The new model. It is None if the model did not change, or if a live run did not keep it."""


class _Connection(NamedTuple):
    transport: GridTransport
    population: Population
    nodes: NodeRegistry

    def messages(self, requests: Sequence[NodeRequest], round_number: int) -> list[Message]:
        # The round is part of the group, so a reply to an earlier round matches nothing.
        return [
            self.transport.message(
                self.nodes.node_of(r.shard), r.build(), f"{round_number}.{index}"
            )
            for index, r in enumerate(requests)
        ]


class FederatedStrategy(Strategy):
    """A strategy whose nodes run fedpace's ClientApp. `outcome` and `evaluation` are the latest
    round's."""

    outcome: TrainingOutcome
    evaluation: Evaluation

    def __init__(self, config: Config, num_nodes: int | None = None) -> None:
        assembly.load(config)
        if config.submodel.is_on:
            raise InputError(
                "A strategy returns the arrays of one model, and sub-models end in one for each "
                "width. Use `fedpace run`, or `flwr run` with fedpace's ServerApp."
            )
        self.config, self._num_nodes, self._warnings = config, num_nodes, WarningLog()
        self._connection: _Connection | None = None
        self._assembled: tuple[Parts, Schedule] | None = None
        self._state = ServerState(0, [])
        # There is no run folder here for users' state.
        self._scratch = tempfile.TemporaryDirectory(prefix="fedpace-")

    def build_model(self, grid: Grid) -> Any:
        """Return the seeded, untrained Keras model for the nodes' data."""
        population = self._connect(grid).population
        name, engine = population.model_name, population.spec.engine
        return KerasModel(BuildOptions(name, population.schema, self.config, engine)).model

    def initial_arrays(self, grid: Grid) -> ArrayRecord:
        """Return that model's weights."""
        model = self._connect(grid).population.model
        return to_record(model.frozen.full(model.initial_weights()))

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        self.config, self._assembled = self._config_for(num_rounds), None
        self._state = ServerState(0, [])
        if self.config.log.tensorboard:
            self._warnings.add("A strategy has no run folder, so log.tensorboard has no effect.")
        if self._needs_own_loop():
            result = self._run_schedule(grid, initial_arrays, timeout, evaluate_fn)
        else:
            rest = timeout, train_config, evaluate_config, evaluate_fn
            result = super().start(grid, initial_arrays, num_rounds, *rest)
        result.arrays = result.arrays or initial_arrays
        return result

    @override
    def summary(self) -> None:
        err.print(str(self.config.algorithm))

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.config.algorithm.schedule != "synchronous":
            raise InputError(
                f"algorithm.schedule = {self.config.algorithm.schedule} has no rounds that "
                "configure_train could send. Call `start`."
            )
        weights, (parts, _) = self._without_frozen(grid, arrays), self._assemble(grid)
        parts.federation.nodes.wait_for_any()
        self._state = replace(self._state, round=server_round - 1, weights=weights)
        self._round = CohortRound(parts, self._state)
        self._requests = self._round.plan(self._round.select())
        return self._connect(grid).messages(self._requests, server_round)

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        cohort, matched = self._round, _matched(replies, self._requests, server_round)
        del self._round, self._requests  # They hold the old model and the sums.
        cohort.step(cohort.aggregate(cohort.validate(matched)))
        cohort.probe()
        return self._advance(*cohort.record())

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.config.evaluates(server_round):
            return []
        weights, federation = self._without_frozen(grid, arrays), self._assemble(grid)[0].federation
        federation.nodes.refresh()
        self._query = evaluate_on_nodes(federation, replace(self._state, weights=weights))
        try:
            self._requests = next(self._query)
        except StopIteration as stop:
            self._requests, self._query = [], _answered(stop.value)
            next(self._query)
        return self._connect(grid).messages(self._requests, server_round)

    @override
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self.config.evaluates(server_round):
            return self._scored(None)
        assert self._assembled
        matched = sorted(_matched(replies, self._requests, server_round), key=lambda r: r.id)
        return self._scored(self._assembled[0].federation.nodes.run(self._query, matched))

    def _needs_own_loop(self) -> bool:
        """Return whether the config needs more than Flower's fixed number of synchronous rounds."""
        config, ours = self.config, FederatedStrategy
        is_required = config.algorithm.schedule != "synchronous" or config.stop.fleet_seconds
        hooks = [hook for hook in _HOOKS if getattr(type(self), hook) is not getattr(ours, hook)]
        if hooks and is_required:
            raise InputError(
                f"Only Flower's loop calls your {hooks[0]}, and it cannot follow "
                "stop.fleet_seconds "
                "or another algorithm.schedule. Remove the method or the setting."
            )
        if hooks and config.stop.early:
            self._warnings.add(
                f"Flower's loop, which calls your {hooks[0]}, cannot stop early, so stop.target "
                "and stop.patience have no effect."
            )
        return bool(is_required or config.stop.early) and not hooks

    def _run_schedule(
        self, grid: Grid, arrays: ArrayRecord, timeout: float, evaluate: EvaluateFn | None
    ) -> Result:
        """Fill in a result as Flower's loop would, from fedpace's own schedule."""
        self.summary()
        self._state = ServerState(0, self._without_frozen(grid, arrays))
        (parts, schedule), result = self._assemble(grid, timeout), Result()
        if evaluate and (scores := evaluate(0, arrays)) is not None:
            result.evaluate_metrics_serverapp[0] = scores
        for state, found, _, is_checkpoint in schedule.rounds(self._state):
            # Live training may be rounds ahead, and then keeps only the models that are evaluated.
            known = state if is_checkpoint else replace(self._state, round=state.round)
            new, result.train_metrics_clientapp[state.round] = self._advance(known, found)
            arrays = result.arrays = new or arrays
            if (scores := self._scored(found.evaluation)) is not None:
                result.evaluate_metrics_clientapp[state.round] = scores
            if is_checkpoint and evaluate and (scores := evaluate(state.round, arrays)) is not None:
                result.evaluate_metrics_serverapp[state.round] = scores
        parts.federation.nodes.drain()
        return result

    def _advance(
        self, state: ServerState, result: RoundResult
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        assert self._assembled
        federation, before, self._state = self._assembled[0].federation, self._state, state
        if state.parts is not before.parts:
            keep_only(federation.home.folder, files_of(state), state.round)
        self._warnings.add(*result.warnings)
        full = federation.population.model.frozen.full(state.weights)
        arrays = None if state.weights is before.weights else to_record(full)
        self.outcome = TrainingOutcome(**vars(result), arrays=arrays)
        statuses = Counter[str](row.status for row in result.ledger)
        return arrays, MetricRecord({**statuses, **result.metrics})

    def _scored(self, scores: Evaluation | None) -> MetricRecord | None:
        self.evaluation = scores or Evaluation({}, {})
        self._warnings.add(*self.evaluation.warnings)
        return MetricRecord(dict(scores.metrics)) if scores else None

    def _config_for(self, rounds: int) -> Config:
        return self.config.model_copy(update={"rounds": rounds})

    def _connect(self, grid: Grid) -> _Connection:
        if self._connection is None or self._connection.transport.grid is not grid:
            self._state = ServerState(0, [])
            return self._enrol(grid, KerasModel)
        return self._connection

    def _enrol(self, grid: Grid, make_model: ModelMaker) -> _Connection:
        transport = GridTransport(grid)
        lobby = Lobby(transport, self.config.nodes, Terms.of(self.config))
        enrolled = Enrolment(lobby, self.config, make_model, self._warnings).enrol(self._num_nodes)
        self._connection, self._assembled = _Connection(transport, *enrolled), None
        self._warnings.add(*self._connection.population.model.warnings)
        return self._connection

    def _without_frozen(self, grid: Grid, arrays: ArrayRecord) -> Weights:
        """Flower's loop holds full models, so its caller may bring other frozen weights."""
        model, weights = self._connect(grid).population.model, to_weights(arrays)
        given = Frozen.among(weights, model.frozen.by_position)
        if given.sha256 != model.frozen.sha256:
            model.frozen = given
            self._enrol(grid, lambda _: model)
        return given.non_frozen(weights)

    def _assemble(self, grid: Grid, timeout: float = math.inf) -> tuple[Parts, Schedule]:
        _, population, nodes = self._connect(grid)
        if self._assembled is None:
            plugins, config = assembly.load(self.config), settled(self.config, population.model)
            check_settings(record := RunRecord(config=self.config), population)
            check_leaks(self.config, population)
            config = config.with_values(nodes={"timeout": min(timeout, config.nodes.timeout)})
            if guarantee := guarantee_for(config, population.sizes):
                self._warnings.add(*guarantee.warnings(has_started=False))
            home = StateHome(
                Path(self._scratch.name) / "state", record.id, lambda: self._state.node_states
            )
            self._assembled = assembly.assemble(config, plugins, population, nodes, home, guarantee)
            self._warnings.add(*assembly.check_custom_code(self._assembled[0], plugins, False))
        return self._assembled


def _answered(scores: Evaluation) -> Query[Evaluation]:
    yield []
    return scores


def _matched(
    replies: Iterable[Message], requests: Sequence[NodeRequest], round_number: int
) -> Iterator[Reply]:
    """Yield one reply for each request. Flower's loop does not say how long each took."""
    waiting = {f"{round_number}.{index}": index for index in range(len(requests))}
    for reply in replies:
        if (index := waiting.pop(reply.metadata.group_id, None)) is not None:
            yield Reply(index, response_in(reply, type(requests[index].request.content)))
    yield from (Reply(index, TIMED_OUT) for index in waiting.values())
