"""The core's round as a Flower strategy, whose loop sends the messages itself."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpace.common.config import Algorithm, Config
from fedpace.common.config.settings import anchor_paths, check_nesting, flatten, to_config
from fedpace.common.console import WarningLog, err
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import BuildOptions, ModelMaker
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.model.partition import Frozen
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.flower_records import response_in, to_record, to_weights
from fedpace.common.protocol.messages import TIMED_OUT
from fedpace.server import guarantee
from fedpace.server.algorithms.pipeline import parts_for
from fedpace.server.federation import Federation
from fedpace.server.flower.transport import GridTransport
from fedpace.server.local_training import settled
from fedpace.server.nodes.courier import Reply
from fedpace.server.nodes.enrolment import enrol
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.own_parts import check_own_parts
from fedpace.server.population import Population
from fedpace.server.rounds import evaluation
from fedpace.server.rounds.evaluation import Evaluation
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.schedules.synchronous import Cohort
from fedpace.server.state import PartState, ServerState
from fedpace.server.storage.arrays import files_of
from fedpace.server.storage.run_record import RunRecord


@dataclass(frozen=True)
class TrainingOutcome(Training):
    arrays: ArrayRecord | None
    """None if the model stays as it was."""


@dataclass(frozen=True)
class _Connection:
    transport: GridTransport
    population: Population
    roster: NodeRegistry

    def messages(self, requests: Sequence[NodeRequest], number: int) -> list[Message]:
        # The round is part of the group, so a reply to an earlier round matches nothing.
        addressed = enumerate(self.roster.addressed(requests))
        return [self.transport.message(*each, f"{number}.{index}") for index, each in addressed]


class FederatedStrategy(Strategy):
    """Its nodes run fedpace's ClientApp. `outcome` and `evaluation` are the latest round's."""

    outcome: TrainingOutcome
    evaluation: Evaluation
    patience: float
    """Seconds to wait for each reply to the latest training messages."""

    def __init__(self, config: Config, num_nodes: int | None = None) -> None:
        if config.algorithm.schedule != "synchronous":
            raise InputError(
                f"Flower's loop plays synchronous rounds, and not {config.algorithm.schedule}. "
                "Use fedpace.server_app, or `fedpace run`."
            )
        if config.stop.fleet_seconds:
            raise InputError("Flower's loop ends after num_rounds, so stop.fleet_seconds cannot.")
        self.config, self._num_nodes, self._notes = config, num_nodes, WarningLog()
        self._connection: _Connection | None = None
        self._federation: Federation | None = None

    def connect(self, grid: Grid) -> _Connection:
        """Shake hands with a grid's nodes, once."""
        if self._connection is None or self._connection.transport.grid is not grid:
            return self._enrol(grid, KerasModel)
        return self._connection

    def build_model(self, grid: Grid) -> Any:
        """The seeded, untrained Keras model for the nodes' data."""
        population = self.connect(grid).population
        name, engine = population.model_name, population.use.engine
        return KerasModel(BuildOptions(name, population.schema, self.config, engine)).model

    def initial_arrays(self, grid: Grid) -> ArrayRecord:
        model = self.connect(grid).population.model
        return to_record(model.frozen.whole(model.initial_weights()))

    def restore(self, grid: Grid, folder: Path, saved: dict[str, PartState]) -> None:
        """Put the algorithm into a saved state, or its first. Users' state goes in `folder`."""
        population, parts = self.connect(grid).population, parts_for(self.config)
        guarantee.check(self.config, population)
        guarantee.check_delta(self.config, len(population.trainable))
        config = guarantee.with_noise(
            settled(self.config, population.model), len(population.trainable)
        )
        self._notes.add(*guarantee.forecast(config, len(population.trainable)))
        self._federation = Federation.assemble(config, population, parts, folder)
        self._notes.add(*check_own_parts(self._federation, parts))
        self._state = ServerState(0, [], saved)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Flower's own loop, told which round is the last."""
        self.config, self._federation = self._config_for(num_rounds), None
        if self.config.stop.early:
            self._notes.add("Flower's loop cannot stop early, so stop.* has no effect here.")
        if self.config.log.tensorboard:
            self._notes.add(
                "Flower's loop has no run folder, so log.tensorboard has no effect here."
            )
        result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        result.arrays = result.arrays or initial_arrays
        return result

    def summary(self) -> None:
        err.print(str(self.config.algorithm))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        weights = self._live(grid, arrays)
        connection, federation = self.connect(grid), self._federate(grid)
        connection.roster.wait_for_anyone()
        self._state = replace(self._state, round=server_round - 1, weights=weights)
        self._plan = Cohort(Round(federation, self._state, connection.roster))
        self.patience = self._plan.patience
        return connection.messages(self._plan.requests, server_round)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._federation
        before, matched = self._state, _matched(replies, self._plan.requests, server_round)
        self._state, training = self._plan.merge(matched)
        del self._plan  # It holds the old model and the sums.
        for name in files_of(before) - files_of(self._state):
            (self._federation.algorithm.user_states / name).unlink()
        self._notes.add(*training.warnings)
        whole = self._federation.population.model.frozen.whole(self._state.weights)
        arrays = None if self._state.weights is before.weights else to_record(whole)
        self.outcome = TrainingOutcome(
            training.ledger, training.metrics, training.faults, arrays, notes=training.notes
        )
        statuses = Counter[str](row.status for row in training.ledger)
        return arrays, MetricRecord({**statuses, **training.metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.config.evaluates(server_round):
            return []
        weights = self._live(grid, arrays)
        connection, federation = self.connect(grid), self._federate(grid)
        connection.roster.look_around()
        self._measured = evaluation.measures(federation, weights, connection.roster)
        self._scoring = evaluation.requests(
            federation, replace(self._state, weights=weights), connection.roster
        )
        return connection.messages(self._scoring, server_round)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self.config.evaluates(server_round):
            self.evaluation = Evaluation({}, {})
            return None
        assert self._federation
        matched = _matched(replies, self._scoring, server_round)
        self.evaluation = evaluation.pool(self._federation, matched, self._measured)
        self._notes.add(*self.evaluation.warnings)
        return MetricRecord(dict(self.evaluation.metrics))

    def _config_for(self, rounds: int) -> Config:
        return self.config.model_copy(update={"rounds": rounds})

    def _enrol(self, grid: Grid, make_model: ModelMaker) -> _Connection:
        transport, engine = GridTransport(grid), RunRecord(config=self.config).wanted_engine
        enrolled = enrol(transport, self.config, make_model, engine, self._notes, self._num_nodes)
        self._connection, self._federation = _Connection(transport, *enrolled), None
        self._notes.add(*self._connection.population.model.warnings)
        return self._connection

    def _live(self, grid: Grid, arrays: ArrayRecord) -> Weights:
        """Flower's loop holds whole models, so its caller may bring other frozen weights."""
        model, weights = self.connect(grid).population.model, to_weights(arrays)
        given = Frozen.among(weights, model.frozen.by_position)
        if given.sha256 != model.frozen.sha256:
            model.frozen, before = given, self._federation
            population = self._enrol(grid, lambda _: model).population
            self._federation = before and replace(before, population=population)
        return given.live(weights)

    def _federate(self, grid: Grid) -> Federation:
        self.connect(grid)
        if self._federation is None:
            # In a ServerApp of one's own there is no run folder.
            self._scratch = tempfile.TemporaryDirectory(prefix="fedpace-")
            self.restore(grid, Path(self._scratch.name), {})
        assert self._federation
        return self._federation


def _matched(
    replies: Iterable[Message], requests: Sequence[NodeRequest], number: int
) -> Iterator[Reply]:
    """One reply for each request. Flower's loop does not say how long each took."""
    open_requests = {f"{number}.{position}": position for position in range(len(requests))}
    for reply in replies:
        if (position := open_requests.pop(reply.metadata.group_id, None)) is not None:
            yield Reply(position, response_in(reply, type(requests[position].question.content)))
    yield from (Reply(position, TIMED_OUT) for position in open_requests.values())


class Preset(FederatedStrategy):
    name: ClassVar[str]

    def __init__(self, *, num_nodes: int | None = None, **settings: Any) -> None:
        """A strategy takes the keys of [algorithm] directly, and other tables as dictionaries:
        `FedProx(mu=0.1, seed=3, train={"lr": 0.01})`. It waits for `num_nodes` nodes."""
        check_nesting(settings)
        flat = {
            f"algorithm.{key}" if key in Algorithm.model_fields else key: value
            for key, value in flatten(settings).items()
        }
        self._given = anchor_paths(flat, Path.cwd()) | {"algorithm.name": self.name}
        super().__init__(to_config(self._given), num_nodes)

    def _config_for(self, rounds: int) -> Config:
        config, given = super()._config_for(rounds), self._given
        if given.get("rounds") is not None:
            if int(given["rounds"]) != rounds:
                self._notes.add(f"rounds is {given['rounds']}, and num_rounds={rounds} decides.")
        elif config.train.lr_decay_rounds and not given.get("train.lr_decay_rounds"):
            train = config.train.model_copy(update={"lr_decay_rounds": max(1, rounds)})
            return config.model_copy(update={"train": train})
        return config


class FedAvg(Preset):
    """McMahan et al. 2017: no proximal term, and partial work is dropped."""

    name = "fedavg"


class FedProx(Preset):
    """Li et al. 2020: a proximal term, and partial work is kept."""

    name = "fedprox"


class FedSGD(Preset):
    """McMahan et al. 2017: one full-batch step for each user."""

    name = "fedsgd"


class FedAvgM(Preset):
    """Hsu, Qi and Brown 2019: momentum on the server."""

    name = "fedavgm"


class FedAdam(Preset):
    """Reddi et al. 2021: Adam on the server."""

    name = "fedadam"


class FedYogi(Preset):
    """Reddi et al. 2021: Yogi on the server."""

    name = "fedyogi"


class FedAdagrad(Preset):
    """Reddi et al. 2021: Adagrad on the server."""

    name = "fedadagrad"


class FedNova(Preset):
    """Wang et al. 2020: each change is divided by its steps, and partial work is kept."""

    name = "fednova"


class Scaffold(Preset):
    """Karimireddy et al. 2020: control variates, and partial work is kept."""

    name = "scaffold"
