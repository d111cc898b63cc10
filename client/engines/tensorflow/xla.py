"""Training a dense model's steps in one loop that XLA compiles."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import TrainingSamples, padded
from fedpace.client.engines.base import LocalTrainer
from fedpace.client.engines.local_step import StepInputs, TrainState, train_step
from fedpace.client.engines.tensorflow.graphs import Graphs, differentiate, tensor
from fedpace.common.model.learning.learner import Learner, Minibatch
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.messages import StepSpec

_DENSE = {keras.Sequential, layers.InputLayer, layers.Dense}
_DENSE |= {layers.Flatten, layers.Reshape, layers.Rescaling, layers.Normalization, layers.Dropout}
_DENSE |= {layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Softmax}
_DENSE |= {layers.LayerNormalization, layers.Add, layers.Concatenate}
# Limits on the chunk of steps whose samples are gathered for one call of the compiled loop.
MAX_CHUNK_BYTES, MAX_CHUNK_STEPS = 2**21, 64


def is_dense(model: Any) -> bool:
    """Return whether a model is dense, float32 and free of custom code, which XLA may reject."""
    every = list(model._flatten_layers())
    parts = [getattr(layer, "activation", None) for layer in every] + [getattr(model, "loss", None)]
    parts += [each for v in model.trainable_variables for each in (v.constraint, v.regularizer)]
    return all(
        (type(layer) in _DENSE or type(layer).__name__ == "Functional")
        and layer.dtype_policy.name == "float32"
        for layer in every
    ) and all(getattr(part, "__module__", "keras").startswith("keras") for part in parts)


class XlaTrainer(LocalTrainer):
    """A trainer that pads every batch to `rows`, and runs the compiled loop on chunks of steps."""

    def __init__(
        self,
        graphs: Graphs,
        spec: StepSpec,
        carry: TrainState,
        inputs: StepInputs,
        samples: TrainingSamples,
        rows: int,
    ) -> None:
        chunk = max(1, min(MAX_CHUNK_STEPS, MAX_CHUNK_BYTES // (rows * samples.x[0].nbytes)))
        self._learner, self._shape = graphs.learner, (chunk, rows)

        def signature() -> tuple[Any, ...]:
            plan = tf.TensorSpec([None, chunk, rows], tf.int32)
            progress = tf.TensorSpec([2], tf.int32), tf.TensorSpec([], tf.float64)
            return carry, inputs, graphs.sample_specs(spec.weighted), plan, *progress

        steps = partial(_run_chunks, self._learner, spec)
        self._graph = graphs.traced((spec, self._shape), steps, signature)
        self._carry, self._inputs = carry, (inputs, list(map(tensor, samples)))
        self._done, self._loss_sum = 0, np.float64(0)

    @override
    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        chunk, rows = self._shape
        plan = padded(indices, sizes, -(-len(sizes) // chunk) * chunk, rows)
        span = np.array([self._done, self._done + len(sizes)], np.int32)
        tensors = map(tensor, (plan.reshape(-1, chunk, rows), span, self._loss_sum))
        self._carry, self._loss_sum = self._graph(self._carry, *self._inputs, *tensors)
        self._done += len(sizes)
        return float(self._loss_sum)

    @override
    def weights(self) -> Weights:
        tensors = self._learner.to_weights(self._carry.weights, self._carry.state)
        return list(map(np.asarray, tensors))


def _run_chunks(learner: Learner, spec: StepSpec, *arguments: Any) -> Any:
    """Gather each chunk's samples outside the compiled loop, which so never sees a user's size."""
    carry, inputs, samples, plan, span, loss_sum = arguments
    loop = tf.function(partial(_run_steps, learner, spec), jit_compile=True, autograph=False)

    def chunk(index: Any, carry: TrainState, loss_sum: Any) -> Any:
        rows, done = plan[index], span[0] + index * plan.shape[1]
        batches = [tf.gather(part, tf.maximum(rows, 0)) for part in samples]
        batches.append(tf.cast(rows >= 0, tf.float32))
        count = tf.minimum(plan.shape[1], span[1] - done)
        # As floats, since XLA would compile again for each value of an integer that bounds a loop.
        counts = tf.cast(tf.stack([count, done]), tf.float64)
        return index + 1, *loop(carry, inputs, batches, counts, loss_sum)

    start, chunks = (0, carry, loss_sum), tf.shape(plan)[0]
    return tf.while_loop(lambda index, *_: index < chunks, chunk, start, parallel_iterations=1)[1:]


def _run_steps(learner: Learner, spec: StepSpec, *arguments: Any) -> Any:
    carry, inputs, batches, counts, loss_sum = arguments
    count, done = tf.unstack(tf.cast(counts, tf.int32))

    def step(index: Any, carry: TrainState, loss_sum: Any) -> Any:
        *parts, mask = (tf.gather(part, index) for part in batches)
        batch, step = Minibatch(*parts)._replace(mask=mask), done + index + 1
        carry, loss = train_step(learner, differentiate, spec, carry, inputs, batch, step)
        samples = tf.cast(tf.reduce_sum(mask), tf.float64)
        return index + 1, carry, loss_sum + tf.cast(loss, tf.float64) * samples

    return tf.while_loop(lambda index, *_: index < count, step, (0, carry, loss_sum))[1:]
