"""The warm trainer. Import this after `common.environment.load_tensorflow`."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from client.batches import EVALUATION_BATCH, BatchOrder, bundles
from client.graphs import Graphs
from client.pace import run_paced
from client.solver import Rates, Slots
from common.contents import Recipe, Score, TrainResult, TrainTask
from common.dataset import Samples
from common.schema import Schema
from common.seeding import stream
from common.weights import Trainable, Vector, Weights, join

tensor = tf.convert_to_tensor


class Trainer:
    """Any number of threads may share one: each trains in variables of its own."""

    def __init__(self, model: Any, schema: Schema, *, inline: bool = False) -> None:
        self.model, self._schema = model, schema
        position = {id(variable): index for index, variable in enumerate(model.weights)}
        self.trainable = Trainable(model)
        # None marks a seed of Dropout and the like: state of the model, but no weight of it.
        self._state = [(position.get(id(v)), v) for v in model.non_trainable_variables]
        self._threads = threading.local()
        self._ready: set[Recipe] = set()
        self.graphs = Graphs(model, schema, inline)

    def ready(self, recipe: Recipe) -> None:
        """Trace and compile a recipe's graph by taking one step, so that no clock pays for it."""
        if recipe not in self._ready:
            anchor, state = self._tensors(self.model.get_weights(), stream(0, "trial"))
            x = np.zeros((2, *self._schema.input_shape), self._schema.input_dtype)
            batch = x, *(np.array(part, np.int32) for part in ([0, 0], [0, 1], [0, 2]))
            numbers = np.ones(len(Rates._fields), np.float32), np.float64(0)
            slots = self._slots(recipe, anchor, anchor)
            self.graphs.steps(recipe, slots, state, *map(tensor, (*batch, *numbers)))
            self._ready.add(recipe)

    def train(
        self,
        weights: Weights,
        samples: Samples,
        task: TrainTask,
        step_rate: float | None = None,
        correction: Weights | None = None,
    ) -> tuple[Weights, TrainResult]:
        """Take the task's steps. The clock decides only how many."""
        key, recipe = (task.round, task.user), task.recipe(bool(correction))
        self.ready(recipe)
        order = BatchOrder(len(samples.y), task.batch_size, stream(task.seed, "batches", *key))
        anchor, state = self._tensors(weights, stream(task.seed, "dropout", *key))
        slots = self._slots(recipe, anchor, [tensor(array) for array in correction or []])
        data = [tensor(part) for part in samples]
        rates = tensor(np.array([getattr(task, name) or 0 for name in Rates._fields], np.float32))
        loss_sum, examples = tensor(np.float64(0)), 0

        def advance(steps: int) -> None:
            nonlocal state, loss_sum, examples
            indices, sizes = order.take(steps)
            plan = [tensor(part.astype(np.int32)) for part in (indices, np.r_[0, sizes.cumsum()])]
            state, loss_sum = self.graphs.steps(recipe, slots, state, *data, *plan, rates, loss_sum)
            # A GPU returns before it has finished, and the clock must see the real time.
            float(loss_sum)
            examples += len(indices)

        steps, seconds = run_paced(advance, task.steps, task.deadline, step_rate)
        trained = list(weights)
        positions = self.trainable.positions + [index for index, _ in self._state]
        values = [slot.weight.value() for slot in slots] + state
        for index, value in zip(positions, values, strict=True):
            if index is not None:
                trained[index] = np.asarray(value)
        loss = float(loss_sum) / max(1, examples)
        return trained, TrainResult(steps=steps, loss=loss, seconds=seconds)

    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Score]:
        """No batch mixes users, so it cannot matter who holds whom."""
        inputs, scores = self._tensors(weights, stream(0, "evaluation")), []
        for bundle in bundles(users):
            batches = self.graphs.score(*inputs, *map(tensor, (*bundle.samples, bundle.bounds)))
            rows = iter(batches.numpy().reshape(-1, 2))
            for size in bundle.sizes:
                hits, loss = sum(
                    (next(rows) for _ in range(0, size, EVALUATION_BATCH)), np.zeros(2)
                )
                scores.append(Score(samples=size, correct=int(hits), loss_sum=loss))
        return scores

    def gradient(self, weights: Weights, samples: Samples) -> Vector:
        """Of the mean loss over all the samples."""
        inputs = self._tensors(weights, stream(0, "evaluation"))
        total = np.zeros(self.trainable.size, np.float32)
        for start in range(0, len(samples.y), EVALUATION_BATCH):
            x, y = (part[start : start + EVALUATION_BATCH] for part in samples)
            parts = self.graphs.gradient(*inputs, tensor(x), tensor(y))
            total += join([np.asarray(part) for part in parts]) * (len(y) / len(samples.y))
        return total

    def inexactness(
        self, start: Weights, end: Weights, samples: Samples, mu: float
    ) -> float | None:
        """FedProx's gamma: the share of the local objective's gradient that training left."""
        pull = mu * (self.trainable.vector(end) - self.trainable.vector(start))
        gradients = self.gradient(start, samples), self.gradient(end, samples) + pull
        before, after = (np.square(gradient, dtype=np.float64).sum() for gradient in gradients)
        return float(np.sqrt(after / before)) if before else None

    def _tensors(self, weights: Weights, seeds: np.random.Generator) -> tuple[list[Any], list[Any]]:
        state = [
            seeds.integers(2**30, size=v.shape).astype(v.dtype) if index is None else weights[index]
            for index, v in self._state
        ]
        trainable = [tensor(weights[index]) for index in self.trainable.positions]
        return trainable, list(map(tensor, state))

    def _slots(self, recipe: Recipe, anchor: list[Any], correction: list[Any]) -> list[Slots]:
        unused = [None] * len(anchor)
        resting = [tf.zeros_like(value) for value in anchor] if recipe.momentum else []
        columns = (
            self._variables("weights", anchor),
            anchor if recipe.proximal else unused,
            correction if recipe.correction else unused,
            self._variables("velocities", resting) if resting else unused,
        )
        return [Slots(*row) for row in zip(*columns, strict=True)]

    def _variables(self, name: str, values: list[Any]) -> list[Any]:
        """This thread's variables of that name, set to the values."""
        if not hasattr(self._threads, name):
            setattr(self._threads, name, [tf.Variable(value) for value in values])
        variables: list[Any] = getattr(self._threads, name)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)
        return variables
