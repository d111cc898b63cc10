"""Local training, scoring and the full gradient as TensorFlow graphs, each traced once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from client.engines.local_step import Minibatch, Rates, Slots, backward
from client.engines.tensorflow.solver import descend, differentiate
from common.model.learning.learner import Learner, Lesson, Values
from common.protocol.models import Recipe

Graph = Callable[..., Any]


class Graphs:
    """Weights, data and rates are all arguments, so none of them causes another trace."""

    def __init__(self, learner: Learner, inline: bool, plain: bool) -> None:
        """`inline` runs every op on the calling thread. That halves the cost of a tiny model's
        step, but goes without oneDNN's kernels, which convolutions need more. A `plain` model has
        only Keras's own code, which traces sooner without AutoGraph."""
        self._autograph = not plain
        self._learner, schema = learner, learner.schema
        self._executor = "SINGLE_THREADED_EXECUTOR" if inline else ""
        self._traced: dict[object, Graph] = {}
        self._tracing = threading.Lock()
        self.traces = 0
        self._values = Values(
            *([tf.TensorSpec(v.shape, v.dtype) for v in group] for group in learner.variables)
        )
        # An open batch dimension needs no padding, so BatchNorm sees only real samples.
        self._x = tf.TensorSpec((None, *schema.input_shape), schema.input_dtype)
        self._y = tf.TensorSpec([None], schema.target_dtype)
        self._integers = tf.TensorSpec([None], tf.int32)

    def samples(self, weighted: bool) -> list[Any]:
        return [self._x, self._y, *[tf.TensorSpec([None], tf.float32)] * weighted]

    def steps(
        self, recipe: Recipe, slots: list[Slots], lesson: Lesson | None, state: Any, *inputs: Any
    ) -> Any:
        """Also takes frozen weights, samples, indices, bounds, rates, and the steps and loss so
        far. Gives state and loss."""
        numbers = [tf.TensorSpec([len(Rates._fields)], tf.float32), tf.TensorSpec([], tf.int32)]
        numbers.append(tf.TensorSpec([], tf.float64))
        fixed = self._values.frozen, self.samples(recipe.weighted), self._integers, self._integers
        graph = self.traced(
            recipe, partial(self._steps, recipe), (slots, lesson, state, *fixed, *numbers)
        )
        return graph(slots, lesson, state, *inputs)

    def score(self, *inputs: Any) -> Any:
        """Takes values, x, y and bounds. Gives each batch's hits, summed loss and counters."""
        signature = self._values, self._x, self._y, self._integers
        return self.traced("score", self._score, signature)(*inputs)

    def outputs(self, values: Values, x: Any) -> Any:
        return self.traced("outputs", self._learner.logits, (self._values, self._x))(values, x)

    def gradient(self, values: Values, samples: list[Any]) -> Any:
        """The model behaves as it does in evaluation."""
        signature = self._values, self.samples(weighted=len(samples) > 2)
        return self.traced(("gradient", len(samples)), self._gradient, signature)(values, samples)

    def traced(self, key: object, function: Graph, signature: tuple[Any, ...]) -> Graph:
        with self._tracing, tf.experimental.function_executor_type(self._executor):
            if key not in self._traced:
                self.traces += 1
                traceable = tf.function(function, autograph=self._autograph)
                self._traced[key] = traceable.get_concrete_function(*signature)

        def run(*inputs: Any) -> Any:
            with tf.experimental.function_executor_type(self._executor):
                return self._traced[key](*inputs)

        return run

    def _gradient(self, values: Values, samples: list[Any]) -> Any:
        return backward(self._learner, differentiate, values, Minibatch(*samples), None)[0]

    def _steps(
        self, recipe: Recipe, slots: list[Slots], lesson: Lesson | None, *inputs: Any
    ) -> Any:
        state, frozen, samples, indices, bounds, numbers, done, loss_sum = inputs
        rates, steps = Rates(*tf.unstack(numbers)), tf.size(bounds) - 1

        def step(index: Any, state: Any, loss_sum: Any) -> Any:
            batch = indices[bounds[index] : bounds[index + 1]]
            values = Values([slot.weight.read_value() for slot in slots], state[0], frozen)
            tensors = Minibatch(*(tf.gather(part, batch) for part in samples))
            gradients, own, loss = backward(
                self._learner, differentiate, values, tensors, recipe, lesson
            )
            number = done + index + 1
            state = own, descend(self._learner, recipe, rates, slots, gradients, number, state[1])
            loss_sum += tf.cast(loss, tf.float64) * tf.cast(tf.size(batch), tf.float64)
            return index + 1, state, loss_sum

        start = 0, state, loss_sum
        end = tf.while_loop(lambda index, *_: index < steps, step, start, parallel_iterations=1)
        return end[1:]

    def _score(self, values: Values, x: Any, y: Any, bounds: Any) -> Any:
        def batch(index: Any) -> Any:
            # A gather copies, so a batch's alignment in memory is the same wherever it lies.
            rows = tf.range(bounds[index], bounds[index + 1])
            found = self._learner.assess(values, tf.gather(x, rows), tf.gather(y, rows))
            hits, losses, counters = (tf.cast(part, tf.float64) for part in found)
            return tf.concat([[tf.reduce_sum(hits), tf.reduce_sum(losses)], counters], axis=0)

        batches = tf.range(tf.size(bounds) - 1)
        return tf.map_fn(batch, batches, fn_output_signature=tf.float64, parallel_iterations=1)
