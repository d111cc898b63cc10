"""Training a dense model's steps in one loop that XLA compiles."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import TrainingSamples, aligned, padded
from fedpace.client.engines.base import LocalTrainer
from fedpace.client.engines.local_step import StepInputs, TrainState, train_step
from fedpace.client.engines.tensorflow.graphs import Graphs, differentiate, shared, tensor
from fedpace.common.model.learning.learner import Learner, Minibatch
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.messages import StepSpec

_DENSE = {keras.Sequential, layers.InputLayer, layers.Dense}
_DENSE |= {layers.Flatten, layers.Reshape, layers.Rescaling, layers.Normalization, layers.Dropout}
_DENSE |= {layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Softmax}
_DENSE |= {layers.LayerNormalization, layers.Add, layers.Concatenate}
# The room for the samples that one call can read, and for the indices of its batches.
BUFFER_BYTES, PLAN_INDICES = 2**21, 2**13


def is_dense(network: Any, model: Any) -> bool:
    """Return whether the part of a model that is called is dense, float32 and free of custom code,
    which XLA may reject."""
    every = list(network._flatten_layers())
    parts = [getattr(layer, "activation", None) for layer in every] + [getattr(model, "loss", None)]
    parts += [each for v in model.trainable_variables for each in (v.constraint, v.regularizer)]
    return all(
        (type(layer) in _DENSE or type(layer).__name__ == "Functional")
        and layer.dtype_policy.name == "float32"
        for layer in every
    ) and all(getattr(part, "__module__", "keras").startswith("keras") for part in parts)


class XlaTrainer(LocalTrainer):
    """A trainer that pads every batch to `rows`, and runs the compiled loop on chunks of steps.

    The loop reads its samples from a buffer of a fixed size, so it never sees a user's size.
    """

    def __init__(
        self,
        graphs: Graphs,
        spec: StepSpec,
        carry: TrainState,
        inputs: StepInputs,
        samples: TrainingSamples,
        rows: int,
    ) -> None:
        room = max(rows, BUFFER_BYTES // samples.x[0].nbytes)
        self._learner, self._samples = graphs.learner, samples
        self._buffers = [aligned((room, *part.shape[1:]), part.dtype) for part in samples]
        self._shape = max(1, PLAN_INDICES // rows), rows
        self._holds_all = len(samples.y) <= room
        self._chunk = self._shape[0] if self._holds_all else min(self._shape[0], room // rows)
        for buffer, part in zip(self._buffers, samples, strict=True) if self._holds_all else []:
            buffer[: len(part)] = part
        self._carry, self._inputs = carry, (inputs, list(map(shared, self._buffers)))
        self._loop = graphs.compiled((spec, rows), partial(_run_steps, self._learner, spec))
        self._done, self._loss_sum = 0, 0.0

    @override
    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        table = padded(indices, sizes, len(sizes), self._shape[1])
        for start in range(0, len(table), self._chunk):
            batches, plan = table[start : start + self._chunk], aligned(self._shape, np.int32)
            plan[: len(batches)] = batches if self._holds_all else self._load(batches)
            # As floats, since XLA would compile again for each value of an integer loop bound.
            progress = tensor(np.array([len(batches), self._done, self._loss_sum]))
            self._carry, loss_sum = self._loop(self._carry, *self._inputs, shared(plan), progress)
            self._done, self._loss_sum = self._done + len(batches), float(loss_sum)
        return self._loss_sum

    @override
    def weights(self) -> Weights:
        tensors = self._learner.to_weights(self._carry.weights, self._carry.state)
        return list(map(np.asarray, tensors))

    def _load(self, batches: NDArray[np.int32]) -> NDArray[Any]:
        """Copy some batches' samples into the buffers, and return their indices there."""
        for buffer, part in zip(self._buffers, self._samples, strict=True):
            part.take(batches.ravel(), axis=0, out=buffer[: batches.size], mode="clip")
        return np.where(batches < 0, -1, np.arange(batches.size).reshape(batches.shape))


def _run_steps(learner: Learner, spec: StepSpec, *arguments: Any) -> Any:
    carry, inputs, samples, plan, progress = arguments
    count, done = tf.unstack(tf.cast(progress[:2], tf.int32))

    def step(index: Any, carry: TrainState, loss_sum: Any) -> Any:
        rows = tf.gather(plan, index)
        batch = Minibatch(*(tf.gather(part, tf.maximum(rows, 0)) for part in samples))
        batch = batch._replace(mask=tf.cast(rows >= 0, tf.float32))
        number = done + index + 1
        carry, loss = train_step(learner, differentiate, spec, carry, inputs, batch, number)
        size = tf.cast(tf.reduce_sum(batch.mask), tf.float64)
        return index + 1, carry, loss_sum + tf.cast(loss, tf.float64) * size

    return tf.while_loop(lambda index, *_: index < count, step, (0, carry, progress[2]))[1:]
