"""The `Engine` that runs a Keras model as TensorFlow graphs."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from client.batches import EVALUATION_BATCH, bundles
from client.engines.tensorflow.graphs import Graphs
from client.engines.tensorflow.solver import Rates, Slots
from common import environment
from common.data.dataset import Samples
from common.data.schema import Schema
from common.model.keras_model import trainable_of
from common.model.tensorflow_setup import sees_gpu
from common.model.weights import Vector, Weights, join
from common.protocol.messages import EngineId, Recipe, Score, TrainTask
from common.seeding import stream

tensor = tf.convert_to_tensor


class TensorFlowEngine:
    """Each thread trains in variables of its own."""

    id = EngineId(name="tensorflow", arithmetic=1)

    def __init__(self, model: Any, schema: Schema, *, inline: bool = False) -> None:
        self.model, self._schema = model, schema
        self.platform = f"{environment.cpu()}, TensorFlow {environment.versions()['tensorflow']}"
        self.on_gpu = sees_gpu()
        self.trainable = trainable_of(model)
        position = {id(variable): index for index, variable in enumerate(model.weights)}
        # None marks a seed of Dropout and the like: state of the model, but no weight of it.
        self._state = [(position.get(id(v)), v) for v in model.non_trainable_variables]
        self._threads = threading.local()
        self._ready: set[Recipe] = set()
        self.graphs = Graphs(model, schema, inline)

    def trial_weights(self) -> Weights:
        weights: Weights = self.model.get_weights()
        return weights

    def prepare(self, recipe: Recipe) -> None:
        """By taking one step."""
        if recipe not in self._ready:
            anchor, state = self._tensors(self.model.get_weights(), stream(0, "trial"))
            x = np.zeros((2, *self._schema.input_shape), self._schema.input_dtype)
            y = np.zeros(2, self._schema.target_dtype)
            batch = x, y, *(np.array(part, np.int32) for part in ([0, 1], [0, 2]))
            numbers = np.ones(len(Rates._fields), np.float32), np.float64(0)
            slots = self._slots(recipe, anchor, anchor)
            self.graphs.steps(recipe, slots, state, *map(tensor, (*batch, *numbers)))
            self._ready.add(recipe)

    def begin(
        self, weights: Weights, samples: Samples, task: TrainTask, correction: Vector | None
    ) -> "_Descent":
        recipe = task.recipe(correction is not None)
        self.prepare(recipe)
        anchor, state = self._tensors(weights, stream(task.seed, "dropout", task.round, task.user))
        terms = [] if correction is None else self.trainable.split(correction)
        slots = self._slots(recipe, anchor, [tensor(array) for array in terms])

        def assemble(state: list[Any]) -> Weights:
            trained = list(weights)
            positions = self.trainable.positions + [index for index, _ in self._state]
            values = [slot.weight.value() for slot in slots] + state
            for index, value in zip(positions, values, strict=True):
                if index is not None:
                    trained[index] = np.asarray(value)
            return trained

        return _Descent(partial(self.graphs.steps, recipe, slots), assemble, state, samples, task)

    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Score]:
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

    def outputs(self, weights: Weights, x: NDArray[Any]) -> NDArray[np.float32]:
        inputs, starts = (
            self._tensors(weights, stream(0, "evaluation")),
            range(0, len(x), EVALUATION_BATCH),
        )
        batches = (tensor(x[start : start + EVALUATION_BATCH].copy()) for start in starts)
        return np.concatenate([self.graphs.outputs(*inputs, batch) for batch in batches])

    def gradient(self, weights: Weights, samples: Samples) -> Vector:
        inputs = self._tensors(weights, stream(0, "evaluation"))
        total = np.zeros(self.trainable.size, np.float32)
        for start in range(0, len(samples.y), EVALUATION_BATCH):
            x, y = (part[start : start + EVALUATION_BATCH] for part in samples)
            parts = self.graphs.gradient(*inputs, tensor(x), tensor(y))
            total += join([np.asarray(part) for part in parts]) * (len(y) / len(samples.y))
        return total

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


class _Descent:
    def __init__(
        self,
        steps: Callable[..., Any],
        assemble: Callable[[list[Any]], Weights],
        state: list[Any],
        samples: Samples,
        task: TrainTask,
    ) -> None:
        self._steps, self._assemble, self._state = steps, assemble, state
        self._data = [tensor(part) for part in samples]
        rates = [getattr(task, name) or 0 for name in Rates._fields]
        self._rates, self._loss_sum = tensor(np.array(rates, np.float32)), tensor(np.float64(0))

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        plan = [tensor(part.astype(np.int32)) for part in (indices, np.r_[0, sizes.cumsum()])]
        self._state, self._loss_sum = self._steps(
            self._state, *self._data, *plan, self._rates, self._loss_sum
        )
        # A GPU returns before it has finished, and this waits for it.
        return float(self._loss_sum)

    def weights(self) -> Weights:
        return self._assemble(self._state)
