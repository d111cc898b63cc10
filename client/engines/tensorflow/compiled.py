"""Dense models' steps as one XLA loop. Between TensorFlow's own ops they would mostly wait."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from numpy.typing import NDArray

from fedpace.client.data import TrainingSamples, padded
from fedpace.client.engines.base import LocalTrainer
from fedpace.client.engines.local_step import (
    Hyperparameters,
    Minibatch,
    StepInputs,
    TrainState,
    advance,
)
from fedpace.client.engines.tensorflow.engine import TensorFlowEngine, tensor
from fedpace.client.engines.tensorflow.graphs import differentiate
from fedpace.common.model.learning.learner import Learner, Values
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.protocol.messages import Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest

_DENSE = {keras.Sequential, layers.InputLayer, layers.Dense}
_DENSE |= {layers.Flatten, layers.Reshape, layers.Rescaling, layers.Normalization, layers.Dropout}
_DENSE |= {layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Softmax}
_DENSE |= {layers.LayerNormalization, layers.Add, layers.Concatenate}
# The samples that are gathered for one call of the compiled loop.
GATHERED_BYTES, MOST_STEPS = 2**21, 64


def is_dense(model: Any) -> bool:
    """And all Keras's own, since XLA cannot compile whatever a user's function may do."""
    found = list(model._flatten_layers())
    parts = [getattr(layer, "activation", None) for layer in found] + [getattr(model, "loss", None)]
    parts += [each for v in model.trainable_variables for each in (v.constraint, v.regularizer)]
    return all(
        (type(layer) in _DENSE or type(layer).__name__ == "Functional")
        and layer.dtype_policy.name == "float32"
        for layer in found
    ) and all(getattr(part, "__module__", "keras").startswith("keras") for part in parts)


class CompiledEngine(TensorFlowEngine):
    """It compiles once for each recipe and padded batch size, whatever the users' sizes."""

    _latest: tuple[Weights, list[Any]] = [], []

    def _training(self, weights: Weights, task: TrainRequest) -> Values:
        """A round's users share one copy of the weights, which no step writes to."""
        if self.learner.variables.state:
            return super()._training(weights, task)
        if (latest := self._latest)[0] is not weights:
            self._latest = latest = weights, super()._training(weights, task).trainable
        return Values(latest[1], [], self._frozen)

    def _shapes(self, padding: Padding) -> object:
        return padding.rows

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
        terms = [] if correction is None else list(map(tensor, self.trainable.split(correction)))
        pulling = (self._training(anchor, task) if anchor else values).trainable
        given = StepInputs(
            tensor(Hyperparameters.of(task)), pulling * recipe.proximal, terms, values.frozen
        )
        carry = TrainState.at_rest(
            recipe, values.trainable, values.state, self._optimizer_at_rest(recipe)
        )
        row_bytes = task.padding.rows * samples.x[0].nbytes
        shape = max(1, min(MOST_STEPS, GATHERED_BYTES // row_bytes)), task.padding.rows
        plan = tf.TensorSpec([None, *shape], tf.int32)
        numbers = tf.TensorSpec([2], tf.int32), tf.TensorSpec([], tf.float64)
        graph = self.graphs.traced(
            (recipe, shape),
            partial(_steps, self.learner, recipe),
            (carry, given, self.graphs.samples(recipe.weighted), plan, *numbers),
        )
        return _LocalTrainer(self.learner, graph, shape, carry, [given, list(map(tensor, samples))])


class _LocalTrainer:
    def __init__(
        self,
        learner: Learner,
        graph: Any,
        shape: tuple[int, int],
        carry: TrainState,
        fixed: list[Any],
    ) -> None:
        self._learner, self._graph, self._shape = learner, graph, shape
        self._carry, self._fixed, self._done, self._loss_sum = carry, fixed, 0, np.float64(0)

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        chunk, rows = self._shape
        plan = padded(indices, sizes, -(-len(sizes) // chunk) * chunk, rows)
        span = np.array([self._done, self._done + len(sizes)], np.int32)
        inputs = map(tensor, (plan.reshape(-1, chunk, rows), span, self._loss_sum))
        self._carry, self._loss_sum = self._graph(self._carry, *self._fixed, *inputs)
        self._done += len(sizes)
        return float(self._loss_sum)

    def weights(self) -> Weights:
        return self._learner.weights(self._carry.weights, self._carry.state)


def _steps(learner: Learner, recipe: StepSpec, *inputs: Any) -> Any:
    """Samples are gathered outside the compiled loop, which so never sees a user's size."""
    carry, given, samples, plan, span, loss_sum = inputs
    loop = tf.function(partial(_loop, learner, recipe), jit_compile=True, autograph=False)

    def chunk(index: Any, carry: TrainState, loss_sum: Any) -> Any:
        rows, done = plan[index], span[0] + index * plan.shape[1]
        batches = [tf.gather(part, tf.maximum(rows, 0)) for part in samples]
        batches.append(tf.cast(rows >= 0, tf.float32))
        count = tf.minimum(plan.shape[1], span[1] - done)
        # As floats, since XLA would compile again for each value of an integer that bounds a loop.
        numbers = tf.cast(tf.stack([count, done]), tf.float64)
        return index + 1, *loop(carry, given, batches, numbers, loss_sum)

    start, chunks = (0, carry, loss_sum), tf.shape(plan)[0]
    return tf.while_loop(lambda index, *_: index < chunks, chunk, start, parallel_iterations=1)[1:]


def _loop(learner: Learner, recipe: StepSpec, *inputs: Any) -> Any:
    carry, given, batches, numbers, loss_sum = inputs
    count, done = tf.unstack(tf.cast(numbers, tf.int32))

    def step(index: Any, carry: TrainState, loss_sum: Any) -> Any:
        *parts, mask = (tf.gather(part, index) for part in batches)
        batch = Minibatch(*parts)._replace(mask=mask)
        carry, loss = advance(learner, differentiate, recipe, carry, given, batch, done + index + 1)
        samples = tf.cast(tf.reduce_sum(mask), tf.float64)
        return index + 1, carry, loss_sum + tf.cast(loss, tf.float64) * samples

    return tf.while_loop(lambda index, *_: index < count, step, (0, carry, loss_sum))[1:]
