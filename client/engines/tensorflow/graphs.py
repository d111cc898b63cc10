"""Local training, scoring and the full gradient as TensorFlow graphs, each traced once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from fedpace.client.engines.local_step import (
    Hyperparameters,
    Minibatch,
    Slots,
    backward,
    clipped,
    compiled_update,
    direction,
)
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.protocol.messages import StepSpec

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
        self,
        recipe: StepSpec,
        slots: list[Slots],
        lesson: ObjectiveInputs | None,
        state: Any,
        *inputs: Any,
    ) -> Any:
        """Also takes frozen weights, samples, indices, bounds, rates, and the steps and loss so
        far. Gives state and loss."""
        numbers = [
            tf.TensorSpec([len(Hyperparameters._fields)], tf.float32),
            tf.TensorSpec([], tf.int32),
        ]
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
        self, recipe: StepSpec, slots: list[Slots], lesson: ObjectiveInputs | None, *inputs: Any
    ) -> Any:
        state, frozen, samples, indices, bounds, numbers, done, loss_sum = inputs
        rates, steps = Hyperparameters(*tf.unstack(numbers)), tf.size(bounds) - 1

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


# From this size on, one compiled pass over a variable beats a pass for each term.
FUSE_FROM = 2**18


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, rest = function(weights)
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    # Dense, so that every row of an Embedding keeps its pull to the anchor.
    return tf.nest.map_structure(tf.convert_to_tensor, (gradients, rest))


def descend(
    learner: Learner,
    recipe: StepSpec,
    rates: Hyperparameters,
    slots: list[Slots],
    gradients: list[Any],
    number: Any,
    optimizer: list[Any],
) -> list[Any]:
    """Takes and gives the variables of the model's own optimiser."""
    if recipe.clip:
        gradients = clipped(gradients, rates.clip, _norm)
    if recipe.compiled:
        read = [slot._replace(weight=slot.weight.read_value()) for slot in slots]
        weights, optimizer = compiled_update(learner, recipe, rates, read, gradients, optimizer)
        for slot, weight in zip(slots, weights, strict=True):
            slot.weight.assign(weight)
        return optimizer
    is_plain = not (recipe.proximal or recipe.momentum or recipe.weight_decay)
    is_plain &= not (recipe.clip or recipe.correction or recipe.adam)
    # Once nothing reads the old weights, they are updated in place and not copied.
    with tf.control_dependencies(gradients):
        for position, (slot, gradient) in enumerate(zip(slots, gradients, strict=True)):
            typed = rates.like(gradient)
            if not is_plain and gradient.shape.num_elements() >= FUSE_FROM:
                _fused_update(recipe, typed, slot, gradient, number)
            else:
                delta = _direction(recipe, typed, slot, gradient, number)
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=slot.weight.handle, alpha=typed.lr, delta=delta
                )
            kept = learner.constrained(position, slot.weight)
            if kept is not slot.weight:
                slot.weight.assign(kept)
    return optimizer


def _norm(gradients: list[Any]) -> Any:
    """Recorded runs depend on the order in which these ops sum."""
    return tf.sqrt(tf.add_n([tf.cast(2 * tf.nn.l2_loss(g), tf.float32) for g in gradients]))


def _fused_update(
    recipe: StepSpec, rates: Hyperparameters, slot: Slots, gradient: Any, number: Any
) -> None:
    def update(rates: Hyperparameters, slot: Slots, gradient: Any, number: Any) -> None:
        slot.weight.assign_sub(rates.lr * _direction(recipe, rates, slot, gradient, number))

    tf.function(update, jit_compile=True, autograph=False)(rates, slot, gradient, number)


def _direction(
    recipe: StepSpec, rates: Hyperparameters, slot: Slots, gradient: Any, number: Any
) -> Any:
    found, after = direction(recipe, rates, slot, gradient, number)
    for variable, value in zip(slot, after, strict=True):
        if value is not variable:
            variable.assign(value)
    return found
