"""Local training, scoring and the full gradient as TensorFlow graphs, each traced once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from fedpace.client.engines.local_step import (
    Hyperparameters,
    Slots,
    backward,
    clip_by_norm,
    compiled_update,
    update_direction,
)
from fedpace.common.model.learning.learner import Learner, Minibatch, ObjectiveInputs, Values
from fedpace.common.protocol.messages import StepSpec

Graph = Callable[..., Any]
tensor = tf.convert_to_tensor

# From this many elements on, one compiled pass over a variable beats a pass for each term.
MIN_FUSED_SIZE = 2**18


class Graphs:
    """A model's traced graphs. Weights, data and hyperparameters are arguments, and never retrace.

    `inline` runs every op on the calling thread. That halves the cost of a tiny model's step, but
    goes without oneDNN's kernels, which convolutions need. Only custom code needs `autograph`,
    which slows tracing.
    """

    def __init__(self, learner: Learner, inline: bool, autograph: bool) -> None:
        self.learner, self._autograph, schema = learner, autograph, learner.schema
        self._executor = "SINGLE_THREADED_EXECUTOR" if inline else ""
        self._traced: dict[object, Graph] = {}
        self._lock = threading.Lock()
        self.traces = 0
        self._values = Values(
            *([tf.TensorSpec(v.shape, v.dtype) for v in group] for group in learner.variables)
        )
        # An open batch dimension needs no padding, so BatchNorm sees only real samples.
        self._x = tf.TensorSpec((None, *schema.input_shape), schema.input_dtype)
        self._y = tf.TensorSpec([None, *schema.label_shape], schema.target_dtype)
        self._indices = tf.TensorSpec([None], tf.int32)

    def sample_specs(self, weighted: bool) -> list[Any]:
        """Return the signature of x, y and any sample weights."""
        return [self._x, self._y, *[tf.TensorSpec([None], tf.float32)] * weighted]

    def steps(
        self,
        spec: StepSpec,
        slots: list[Slots],
        state: tuple[list[Any], list[Any]],
        objective: ObjectiveInputs | None,
        *arguments: Any,
    ) -> Any:
        """Run training steps on the slots' variables, and return the new state and loss sum.

        `state` is the model's and its compiled optimiser's. `_steps` unpacks the other arguments.
        """

        def signature() -> tuple[Any, ...]:
            hyper = tf.TensorSpec([len(Hyperparameters._fields)], tf.float32)
            inputs = objective, self._values.frozen, self.sample_specs(spec.weighted), hyper
            progress = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float64)
            return slots, state, *inputs, self._indices, self._indices, *progress

        graph = self.traced(spec, partial(self._steps, spec), signature)
        return graph(slots, state, objective, *arguments)

    def score(self, values: Values, x: Any, y: Any, bounds: Any) -> Any:
        """Return a row for each batch: its correct count, summed loss and metrics' counters."""
        signature = self._values, self._x, self._y, self._indices
        return self.traced("score", self._score, lambda: signature)(values, x, y, bounds)

    def outputs(self, values: Values, x: Any) -> Any:
        """Return a batch's logits."""
        return self.traced("outputs", self._logits, lambda: (self._values, self._x))(values, x)

    def gradient(
        self, values: Values, samples: list[Any], objective: ObjectiveInputs | None
    ) -> Any:
        """Return a batch's gradients in inference mode."""
        signature = self._values, self.sample_specs(weighted=len(samples) > 2), objective
        key = "gradient", len(samples), objective is None
        return self.traced(key, self._gradient, lambda: signature)(values, samples, objective)

    def traced(
        self, key: object, function: Graph, signature: Callable[[], tuple[Any, ...]]
    ) -> Graph:
        """Return the graph that is cached under `key`, tracing the function if there is none. The
        signature is made only then, which saves time on every trip."""
        with self._lock:
            if key not in self._traced:
                self.traces += 1
                with tf.experimental.function_executor_type(self._executor):
                    traceable = tf.function(function, autograph=self._autograph)
                    self._traced[key] = traceable.get_concrete_function(*signature())

        def run(*arguments: Any) -> Any:
            with tf.experimental.function_executor_type(self._executor):
                return self._traced[key](*arguments)

        return run

    def compiled(self, key: object, function: Graph) -> Graph:
        """Return a function of nested tensors that XLA compiles once for `key`."""

        def run(*arguments: Any) -> Any:
            with self._lock:
                if key not in self._traced:
                    self.traces += 1
                    jitted = tf.function(function, jit_compile=True, autograph=False)
                    self._traced[key] = jitted.get_concrete_function(*arguments)
            graph: Any = self._traced[key]
            # An ordinary call checks its arguments, which takes as long as several steps.
            tensors = [leaf for leaf in tf.nest.flatten(arguments) if leaf is not None]
            return graph._call_flat(tensors, graph.captured_inputs)

        return run

    def _gradient(
        self, values: Values, samples: list[Any], objective: ObjectiveInputs | None
    ) -> Any:
        return self._backward(values, Minibatch(*samples), None, objective)[0]

    def _backward(
        self,
        values: Values,
        batch: Minibatch,
        spec: StepSpec | None,
        objective: ObjectiveInputs | None,
    ) -> Any:
        return backward(self.learner, differentiate, values, batch, spec, objective)

    def _logits(self, values: Values, x: Any) -> Any:
        return self.learner.logits(values, x)

    def _sums(self, values: Values, x: Any, y: Any) -> Any:
        results = self.learner.evaluate(values, x, y)
        correct, losses, counters = (tf.cast(part, tf.float64) for part in results)
        return tf.concat([[tf.reduce_sum(correct), tf.reduce_sum(losses)], counters], axis=0)

    def _steps(self, spec: StepSpec, slots: list[Slots], *arguments: Any) -> Any:
        state, objective, frozen, samples, scalars, indices, bounds, done, loss_sum = arguments
        learner, hyper = self.learner, Hyperparameters(*tf.unstack(scalars))
        steps = tf.size(bounds) - 1

        def step(index: Any, state: Any, loss_sum: Any) -> Any:
            rows = indices[bounds[index] : bounds[index + 1]]
            values = Values([slot.weight.read_value() for slot in slots], state[0], frozen)
            batch = Minibatch(*(tf.gather(part, rows) for part in samples))
            gradients, after, loss = self._backward(values, batch, spec, objective)
            optimizer = _apply(learner, spec, hyper, slots, gradients, done + index + 1, state[1])
            loss_sum += tf.cast(loss, tf.float64) * tf.cast(tf.size(rows), tf.float64)
            return index + 1, (after, optimizer), loss_sum

        start = 0, state, loss_sum
        end = tf.while_loop(lambda index, *_: index < steps, step, start, parallel_iterations=1)
        return end[1:]

    def _score(self, values: Values, x: Any, y: Any, bounds: Any) -> Any:
        def batch(index: Any) -> Any:
            # A gather copies, so a batch's alignment in memory is the same wherever it lies.
            rows = tf.range(bounds[index], bounds[index + 1])
            return self._sums(values, tf.gather(x, rows), tf.gather(y, rows))

        batches = tf.range(tf.size(bounds) - 1)
        return tf.map_fn(batch, batches, fn_output_signature=tf.float64, parallel_iterations=1)


def shared(array: Any) -> Any:
    """Return a tensor in the memory of an aligned array."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    """Implement `local_step.Differentiate` with a gradient tape."""
    # Dense, so that the proximal term reaches every row of an Embedding.
    return tf.nest.map_structure(tensor, differentiate_sparsely(function, weights))


def differentiate_sparsely(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    """Return the same, but with only the rows of an Embedding that were looked up."""
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, aux = function(weights)
    return tape.gradient(loss, weights, unconnected_gradients="zero"), aux


def _apply(
    learner: Learner,
    spec: StepSpec,
    hyper: Hyperparameters,
    slots: list[Slots],
    gradients: list[Any],
    step: Any,
    optimizer: list[Any],
) -> list[Any]:
    """Apply gradients to the slots' variables, and return the compiled optimiser's new state."""
    if spec.clip:
        gradients = clip_by_norm(gradients, hyper.clip, _norm)
    if spec.compiled:
        read = [slot._replace(weight=slot.weight.read_value()) for slot in slots]
        weights, optimizer = compiled_update(learner, spec, hyper, read, gradients, optimizer)
        for slot, weight in zip(slots, weights, strict=True):
            slot.weight.assign(weight)
        return optimizer
    terms = spec.proximal, spec.momentum, spec.weight_decay, spec.clip, spec.correction, spec.adam
    # Once nothing reads the old weights, they are updated in place and not copied.
    with tf.control_dependencies(gradients):
        for index, (slot, gradient) in enumerate(zip(slots, gradients, strict=True)):
            typed = hyper.cast_like(gradient)
            if any(terms) and gradient.shape.num_elements() >= MIN_FUSED_SIZE:
                _fused_update(spec, typed, slot, gradient, step)
            else:
                delta = _update_slots(spec, typed, slot, gradient, step)
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=slot.weight.handle, alpha=typed.lr, delta=delta
                )
            constrained = learner.constrain(index, slot.weight)
            if constrained is not slot.weight:
                slot.weight.assign(constrained)
    return optimizer


def _norm(gradients: list[Any]) -> Any:
    # Recorded runs depend on the order in which these ops sum.
    return tf.sqrt(tf.add_n([tf.cast(2 * tf.nn.l2_loss(g), tf.float32) for g in gradients]))


def _fused_update(
    spec: StepSpec, hyper: Hyperparameters, slot: Slots, gradient: Any, step: Any
) -> None:
    def update(hyper: Hyperparameters, slot: Slots, gradient: Any, step: Any) -> None:
        slot.weight.assign_sub(hyper.lr * _update_slots(spec, hyper, slot, gradient, step))

    tf.function(update, jit_compile=True, autograph=False)(hyper, slot, gradient, step)


def _update_slots(
    spec: StepSpec, hyper: Hyperparameters, slot: Slots, gradient: Any, step: Any
) -> Any:
    """Assign a weight's new moments, and return its update direction."""
    direction, after = update_direction(spec, hyper, slot, gradient, step)
    for variable, value in zip(slot, after, strict=True):
        if value is not variable:
            variable.assign(value)
    return direction
