"""The server's side of every algorithm, as a Flower strategy."""

import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from common.config import Config
from common.console import err
from common.environment import load_tensorflow
from common.errors import InputError
from common.messages import to_record
from common.models import build_model
from common.weights import Trainable
from server.algorithms.chain import Chain, parts_for
from server.checkpoint import PartState
from server.courier import Courier
from server.dissimilarity import dissimilarity
from server.evaluation import Evaluation, evaluation_messages, pool
from server.notes import Notes
from server.recording import Recording
from server.roster import Roster
from server.training_round import Outcome, TrainingRound


class FederatedStrategy(Strategy):
    """Its nodes run fedpace's ClientApp. `outcome` and `evaluation` are the latest round's."""

    outcome: Outcome
    evaluation: Evaluation
    patience: float
    """Seconds to wait for each reply to the latest training messages."""

    def __init__(
        self,
        config: Config,
        num_nodes: int | None = None,
        notes: Notes | None = None,
        recording: Recording | None = None,
    ) -> None:
        self.config = config
        self._num_nodes, self._notes, self._recording = num_nodes, notes or Notes(), recording
        self._courier: Courier | None = None
        self._parts = parts_for(config)
        self._chain: Chain | None = None
        self._model: Any = None

    def connect(self, grid: Grid) -> tuple[Courier, Roster]:
        """Shake hands with a grid's nodes, once."""
        if self._courier is None or self._courier.grid is not grid:
            courier = Courier(grid)
            only = self._recording.users if self._recording else None
            self._roster = Roster(courier, self.config, self._notes, self._num_nodes, only)
            self._courier, self._model, self._chain = courier, None, None
            self._check_privacy()
        return self._courier, self._roster

    def build_model(self, grid: Grid) -> Any:
        """The seeded, untrained Keras model for the nodes' data."""
        _, roster = self.connect(grid)
        load_tensorflow()
        import keras

        with keras.device("cpu"):
            self._model = build_model(roster.model_name, roster.schema, self.config.seed)
        return self._model

    def restore(self, grid: Grid, folder: Path, saved: dict[str, PartState]) -> Chain:
        """Put the algorithm into a saved state, or its first. Users' state goes in `folder`."""
        _, roster = self.connect(grid)
        trainable = Trainable(self.build_model(grid) if self._model is None else self._model)
        self._chain = Chain(self.config, self._parts, trainable)
        self._chain.restore({user: roster.sizes[user] for user in roster.trainable}, folder, saved)
        return self._chain

    def initial_arrays(self, grid: Grid) -> ArrayRecord:
        return to_record(self.build_model(grid).get_weights())

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Flower's own loop, told which round is the last, since that one is evaluated."""
        self.config = self.config.model_copy(update={"rounds": num_rounds})
        self._chain = None
        result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        result.arrays = result.arrays or initial_arrays
        return result

    def summary(self) -> None:
        err.print(str(self.config.algorithm))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        _, roster = self.connect(grid)
        if not roster.trainable:
            raise InputError("No user has any training data.")
        roster.refresh()
        self._round = TrainingRound(
            self._chain_for(grid), roster, server_round, arrays, self._recording
        )
        self.patience = self._round.patience
        return self._round.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        outcome = self.outcome = self._round.collect(replies)
        del self._round  # It holds the old model and the sums.
        for fault in outcome.faults:
            self._notes.add(f"A user's work was unusable: {fault}")
        metrics = MetricRecord(dict(Counter(row.status for row in outcome.ledger)))
        metrics.update(outcome.metrics)
        return outcome.arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.config.evaluates(server_round):
            return []
        courier, roster = self.connect(grid)
        roster.look_around()
        self._measures = {}
        if self.config.measure.dissimilarity:
            size = self._chain_for(grid).trainable.size
            value = dissimilarity(self.config, courier, roster, arrays, size)
            self._measures = {} if value is None else {"dissimilarity": value}
        return evaluation_messages(self.config, roster, arrays)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self.config.evaluates(server_round):
            self.evaluation = Evaluation({}, {})
            return None
        self.evaluation = pool(replies, self._roster, self._notes)
        self.evaluation.metrics.update(self._measures)
        return MetricRecord(dict(self.evaluation.metrics))

    def _chain_for(self, grid: Grid) -> Chain:
        if self._chain:
            return self._chain
        # In a ServerApp of one's own there is no run folder.
        self._scratch = tempfile.TemporaryDirectory(prefix="fedpace-")
        return self.restore(grid, Path(self._scratch.name), {})

    def _check_privacy(self) -> None:
        if self.config.privacy.clip and any(s.survey.keeps_statistics for s in self._roster.slots):
            raise InputError(
                "The privacy guarantee would not hold: the model keeps statistics of the data, as "
                "BatchNorm does, which get no noise. Use GroupNormalization instead."
            )
