"""The `Engine` that runs a Keras model as TensorFlow graphs."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from fedpace.client.data import EvalBatches, TrainingSamples
from fedpace.client.engines.base import LocalTrainer
from fedpace.client.engines.keras_engine import KerasEngine
from fedpace.client.engines.local_step import Hyperparameters, Slots
from fedpace.client.engines.tensorflow.graphs import Graphs
from fedpace.common import environment
from fedpace.common.model.backends import sees_gpu
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest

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
        recipe: StepSpec,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None,
    ) -> LocalTrainer:
        values = self._training(weights, task)
        terms = [] if correction is None else self.trainable.split(correction)
        pulling = self._training(anchor, task).trainable if anchor else None
        slots = self._slots(recipe, values.trainable, pulling, list(map(tensor, terms)))
        lesson = self._lesson(anchor or weights, samples)
        state = values.state, self._optimizer_at_rest(recipe)
        fixed = values.frozen, list(map(tensor, samples))
        return _LocalTrainer(self, recipe, slots, state, fixed, Hyperparameters.of(task), lesson)

    def _tensor(self, array: NDArray[Any]) -> Any:
        return tensor(array)

    def _score(self, values: Values, bundle: EvalBatches) -> NDArray[np.float64]:
        return np.asarray(self.graphs.score(values, *map(tensor, (*bundle.samples, bundle.bounds))))

    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self.graphs.outputs(values, tensor(x)))

    def _gradient(self, values: Values, batch: TrainingSamples) -> list[Any]:
        return list(self.graphs.gradient(values, list(map(tensor, batch))))

    def _slots(
        self, recipe: StepSpec, start: list[Any], anchor: list[Any] | None, correction: list[Any]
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


class _LocalTrainer:
    def __init__(
        self,
        engine: TensorFlowEngine,
        recipe: StepSpec,
        slots: list[Slots],
        state: tuple[list[Any], list[Any]],
        fixed: tuple[list[Any], list[Any]],
        rates: Vector,
        lesson: ObjectiveInputs | None,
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
