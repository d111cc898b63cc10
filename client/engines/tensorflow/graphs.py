"""Local training, scoring and the full gradient as TensorFlow graphs, each traced once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from client.engines.tensorflow.solver import Rates, Slots, descend
from common.data.schema import Schema
from common.protocol.messages import Recipe

Graph = Callable[..., Any]


class Graphs:
    """Weights, data and rates are all arguments, so none of them causes another trace."""

    def __init__(self, model: Any, schema: Schema, inline: bool) -> None:
        """`inline` runs every op on the calling thread. That halves the cost of a tiny model's
        step, but goes without oneDNN's kernels, which convolutions need more."""
        self._model = model
        self._executor = "SINGLE_THREADED_EXECUTOR" if inline else ""
        self._traced: dict[object, Graph] = {}
        self._tracing = threading.Lock()
        self.traces = 0
        self._weights, self._state = (
            [tf.TensorSpec(variable.shape, variable.dtype) for variable in group]
            for group in (model.trainable_variables, model.non_trainable_variables)
        )
        # An open batch dimension needs no padding, so BatchNorm sees only real samples.
        self._x = tf.TensorSpec((None, *schema.input_shape), schema.input_dtype)
        self._y = tf.TensorSpec([None], schema.target_dtype)
        self._integers = tf.TensorSpec([None], tf.int32)
        self._loss = _LOSSES[schema.task]

    def steps(self, recipe: Recipe, slots: list[Slots], *inputs: Any) -> Any:
        """Takes state, x, y, indices, bounds, rates and the loss so far. Gives state and loss."""
        numbers = tf.TensorSpec([len(Rates._fields)], tf.float32), tf.TensorSpec([], tf.float64)
        signature = slots, self._state, self._x, self._y, *[self._integers] * 2, *numbers
        return self._graph(recipe, partial(self._steps, recipe), signature)(slots, *inputs)

    def score(self, *inputs: Any) -> Any:
        """Takes weights, state, x, y and bounds. Gives each batch's hits and summed loss."""
        signature = self._weights, self._state, self._x, self._y, self._integers
        return self._graph("score", self._score, signature)(*inputs)

    def outputs(self, *inputs: Any) -> Any:
        """Takes weights, state and x."""
        return self._graph("outputs", self._outputs, (self._weights, self._state, self._x))(*inputs)

    def gradient(self, *inputs: Any) -> Any:
        """Takes weights, state, x and y. The model behaves as it does in evaluation."""
        signature = self._weights, self._state, self._x, self._y
        return self._graph("gradient", partial(self._backward, False), signature)(*inputs)[0]

    def _graph(self, key: object, function: Graph, signature: tuple[Any, ...]) -> Graph:
        with self._tracing, tf.experimental.function_executor_type(self._executor):
            if key not in self._traced:
                self._traced[key] = tf.function(function).get_concrete_function(*signature)

        def run(*inputs: Any) -> Any:
            with tf.experimental.function_executor_type(self._executor):
                return self._traced[key](*inputs)

        return run

    def _backward(self, training: bool, weights: Any, state: Any, x: Any, y: Any) -> Any:
        self.traces += 1
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits, state, penalties = self._model.stateless_call(
                weights, state, x, training=training, return_losses=True
            )
            loss = tf.reduce_mean(self._loss(y, logits))
            for penalty in penalties:
                loss += tf.cast(tf.reduce_sum(penalty), loss.dtype)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        # Dense, so that every row of an Embedding keeps its pull to the anchor.
        dense, state = ([tf.convert_to_tensor(v) for v in group] for group in (gradients, state))
        return dense, state, loss

    def _steps(self, recipe: Recipe, slots: list[Slots], *inputs: Any) -> Any:
        state, x, y, indices, bounds, numbers, loss_sum = inputs
        rates, steps = Rates(*tf.unstack(numbers)), tf.size(bounds) - 1

        def step(index: Any, state: Any, loss_sum: Any) -> Any:
            batch = indices[bounds[index] : bounds[index + 1]]
            weights = [slot.weight.read_value() for slot in slots]
            gradients, state, loss = self._backward(
                True, weights, state, tf.gather(x, batch), tf.gather(y, batch)
            )
            descend(recipe, rates, slots, gradients)
            loss_sum += tf.cast(loss, tf.float64) * tf.cast(tf.size(batch), tf.float64)
            return index + 1, state, loss_sum

        start = 0, state, loss_sum
        return tf.while_loop(lambda index, *_: index < steps, step, start, parallel_iterations=1)[
            1:
        ]

    def _outputs(self, weights: Any, state: Any, x: Any) -> Any:
        self.traces += 1
        return tf.cast(self._model.stateless_call(weights, state, x, training=False)[0], tf.float32)

    def _score(self, weights: Any, state: Any, x: Any, y: Any, bounds: Any) -> Any:
        self.traces += 1

        def batch(index: Any) -> Any:
            # A gather copies, so a batch's alignment in memory is the same wherever it lies.
            rows = tf.range(bounds[index], bounds[index + 1])
            labels = tf.gather(y, rows)
            logits, _ = self._model.stateless_call(
                weights, state, tf.gather(x, rows), training=False
            )
            hits = tf.argmax(logits, axis=1, output_type=tf.int32) == tf.cast(labels, tf.int32)
            parts = hits, self._loss(labels, logits)
            return tf.stack([tf.reduce_sum(tf.cast(part, tf.float64)) for part in parts])

        batches = tf.range(tf.size(bounds) - 1)
        return tf.map_fn(batch, batches, fn_output_signature=tf.float64, parallel_iterations=1)


def _cross_entropy(labels: Any, logits: Any) -> Any:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))


def _squared_error(targets: Any, outputs: Any) -> Any:
    return tf.square(tf.cast(outputs[:, 0], tf.float32) - targets)


_LOSSES = {"classification": _cross_entropy, "regression": _squared_error}
