"""The warm trainer. Import this after `common.environment.load_tensorflow`."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from client.batches import BatchOrder
from client.graphs import Graphs
from client.pace import run_paced
from common.contents import Score, TrainResult, TrainTask
from common.dataset import Samples
from common.schema import Schema
from common.seeding import stream
from common.weights import Weights

EVALUATION_BATCH = 128

tensor = tf.convert_to_tensor


class Trainer:
    """Any number of threads may share one: each trains in variables of its own."""

    def __init__(self, model: Any, schema: Schema, *, inline: bool = False) -> None:
        self.model = model
        position = {id(variable): index for index, variable in enumerate(model.weights)}
        self._trainable = [position[id(variable)] for variable in model.trainable_variables]
        # None marks a seed of Dropout and the like: state of the model, but no weight of it.
        self._state = [(position.get(id(v)), v) for v in model.non_trainable_variables]
        self._threads = threading.local()
        self.graphs = Graphs(model, schema, self._variables(), inline)

    def train(
        self, weights: Weights, samples: Samples, task: TrainTask, step_rate: float | None = None
    ) -> tuple[Weights, TrainResult]:
        """Take steps w <- w - lr (g + mu (w - w0)). The clock decides only how many."""
        key = task.round, task.user
        order = BatchOrder(len(samples.y), task.batch_size, stream(task.seed, "batches", *key))
        anchor, state = self._tensors(weights, stream(task.seed, "dropout", *key))
        variables = self._variables()
        for variable, value in zip(variables, anchor, strict=True):
            variable.assign(value, read_value=False)
        data = [tensor(part) for part in samples]
        lr, mu, loss_sum = (tensor(np.float64(number)) for number in (task.lr, task.mu, 0))
        examples = 0

        def advance(steps: int) -> None:
            nonlocal state, loss_sum, examples
            indices, sizes = order.take(steps)
            plan = [tensor(part.astype(np.int32)) for part in (indices, np.r_[0, sizes.cumsum()])]
            state, loss_sum = self.graphs.steps(
                variables, anchor, state, *data, *plan, lr, mu, loss_sum
            )
            examples += len(indices)

        steps, seconds = run_paced(advance, task.steps, task.deadline, step_rate)
        trained = list(weights)
        positions = self._trainable + [index for index, _ in self._state]
        for index, value in zip(positions, [*variables, *state], strict=True):
            if index is not None:
                trained[index] = np.asarray(value.numpy())
        loss = float(loss_sum) / max(1, examples)
        return trained, TrainResult(steps=steps, loss=loss, seconds=seconds)

    def scorer(self, weights: Weights) -> Callable[[Samples], Score]:
        """Scores one user a call. No batch mixes users, so it cannot matter who holds whom."""
        inputs = self._tensors(weights, stream(0, "evaluation"))

        def score(samples: Samples) -> Score:
            correct, loss_sum = 0, 0.0
            for start in range(0, len(samples.y), EVALUATION_BATCH):
                batch = [tensor(part[start : start + EVALUATION_BATCH]) for part in samples]
                hits, loss = self.graphs.score(*inputs, *batch)
                correct, loss_sum = correct + int(hits), loss_sum + float(loss)
            return Score(samples=len(samples.y), correct=correct, loss_sum=loss_sum)

        return score

    def _tensors(self, weights: Weights, seeds: np.random.Generator) -> tuple[list[Any], list[Any]]:
        state = [
            seeds.integers(2**30, size=v.shape).astype(v.dtype) if index is None else weights[index]
            for index, v in self._state
        ]
        return [tensor(weights[index]) for index in self._trainable], list(map(tensor, state))

    def _variables(self) -> list[Any]:
        if not hasattr(self._threads, "variables"):
            self._threads.variables = [
                tf.Variable(tf.zeros(variable.shape, variable.dtype))
                for variable in self.model.trainable_variables
            ]
        variables: list[Any] = self._threads.variables
        return variables
