"""The `Engine` that runs a Keras model as TensorFlow graphs."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from client.batches import Bundle, TrainingSamples
from client.engines.interface import Descent
from client.engines.keras_engine import KerasEngine
from client.engines.local_step import Rates, Slots
from client.engines.tensorflow.graphs import Graphs
from common import environment
from common.model.learning.learner import Learner, Lesson, Values
from common.model.tensorflow_setup import sees_gpu
from common.model.weights import Vector, Weights
from common.protocol.models import EngineId, Padding, Recipe
from common.protocol.training import TrainTask

tensor = tf.convert_to_tensor


class TensorFlowEngine(KerasEngine):
    """Each thread trains in variables of its own."""

    def __init__(
        self, learner: Learner, engine_id: EngineId, *, inline: bool = False, plain: bool = False
    ) -> None:
        super().__init__(learner, engine_id)
        self.platform = f"{environment.cpu()}, TensorFlow {tf.__version__}"
        self.on_gpu = sees_gpu()
        self._threads = threading.local()
        self.graphs = Graphs(learner, inline, plain)

    def _shapes(self, padding: Padding) -> object:
        return None

    def _descent(
        self,
        recipe: Recipe,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainTask,
        correction: Vector | None,
        anchor: Weights | None,
    ) -> Descent:
        values = self._training(weights, task)
        terms = [] if correction is None else self.trainable.split(correction)
        pulling = self._training(anchor, task).trainable if anchor else None
        slots = self._slots(recipe, values.trainable, pulling, list(map(tensor, terms)))
        lesson = self._lesson(anchor or weights, samples)
        state = values.state, self._optimizer_at_rest(recipe)
        fixed = values.frozen, list(map(tensor, samples))
        return _Descent(self, recipe, slots, state, fixed, Rates.of(task), lesson)

    def _tensor(self, array: NDArray[Any]) -> Any:
        return tensor(array)

    def _score(self, values: Values, bundle: Bundle) -> NDArray[np.float64]:
        return np.asarray(self.graphs.score(values, *map(tensor, (*bundle.samples, bundle.bounds))))

    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self.graphs.outputs(values, tensor(x)))

    def _gradient(self, values: Values, batch: TrainingSamples) -> list[Any]:
        return list(self.graphs.gradient(values, list(map(tensor, batch))))

    def _slots(
        self, recipe: Recipe, start: list[Any], anchor: list[Any] | None, correction: list[Any]
    ) -> list[Slots]:
        unused, has_velocity = [None] * len(start), recipe.momentum or recipe.adam
        resting = [tf.zeros_like(value) for value in start] if has_velocity else []
        whose = "own" if anchor else "shared"
        columns = (
            self._variables(f"{whose} weights", start),
            (anchor or start) if recipe.proximal else unused,
            correction if recipe.correction else unused,
            self._variables(f"{whose} velocities", resting) if has_velocity else unused,
            self._variables(f"{whose} squares", resting) if recipe.adam else unused,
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
        engine: TensorFlowEngine,
        recipe: Recipe,
        slots: list[Slots],
        state: tuple[list[Any], list[Any]],
        fixed: tuple[list[Any], list[Any]],
        rates: Vector,
        lesson: Lesson | None,
    ) -> None:
        """`state` is the model's and its optimiser's, `fixed` the frozen weights and samples."""
        self._engine, self._recipe, self._slots, self._state = engine, recipe, slots, state
        self._fixed, self._lesson = fixed, lesson
        self._rates, self._done, self._loss_sum = tensor(rates), 0, tensor(np.float64(0))

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        plan = [tensor(part.astype(np.int32)) for part in (indices, np.r_[0, sizes.cumsum()])]
        numbers = self._rates, tensor(np.int32(self._done)), self._loss_sum
        self._state, self._loss_sum = self._engine.graphs.steps(
            self._recipe, self._slots, self._lesson, self._state, *self._fixed, *plan, *numbers
        )
        self._done += len(sizes)
        # A GPU returns before it has finished, and this waits for it.
        return float(self._loss_sum)

    def weights(self) -> Weights:
        trained = [slot.weight.value() for slot in self._slots]
        return self._engine.learner.weights(trained, self._state[0])
