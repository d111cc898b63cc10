"""Local training and evaluation as two TensorFlow graphs, each traced once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from common.schema import Schema


class Graphs:
    """Weights, data and settings are all arguments, so nothing causes another trace."""

    def __init__(self, model: Any, schema: Schema, variables: list[Any], inline: bool) -> None:
        """`inline` runs every op on the calling thread. That halves the cost of a tiny model's
        step, but goes without oneDNN's kernels, which convolutions need more."""
        self._model = model
        self._executor = "SINGLE_THREADED_EXECUTOR" if inline else ""
        self.traces = 0
        weights, state = (
            [tf.TensorSpec(variable.shape, variable.dtype) for variable in group]
            for group in (model.trainable_variables, model.non_trainable_variables)
        )
        # An open batch dimension needs no padding, so BatchNorm sees only real samples.
        x = tf.TensorSpec((None, *schema.input_shape), schema.input_dtype)
        integers, number = tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.float64)
        self.steps = self._compile(
            self._steps, variables, weights, state, x, *[integers] * 3, *[number] * 3
        )
        self.score = self._compile(self._score, weights, state, x, integers)

    def _compile(self, function: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
        with tf.experimental.function_executor_type(self._executor):
            graph = tf.function(function).get_concrete_function(*signature)

        def run(*inputs: Any) -> Any:
            with tf.experimental.function_executor_type(self._executor):
                return graph(*inputs)

        return run

    def _steps(self, *inputs: Any) -> Any:
        variables, anchor, state, x, y, indices, bounds, lr, mu, loss_sum = inputs
        self.traces += 1
        rates = [tf.cast(lr, variable.dtype) for variable in variables]
        pulls = [tf.cast(lr * mu, variable.dtype) for variable in variables]

        def descend(sizes: list[Any], directions: list[Any]) -> None:
            for variable, size, direction in zip(variables, sizes, directions, strict=True):
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variable.handle, alpha=size, delta=direction
                )

        def step(proximal: bool, index: Any, state: Any, loss_sum: Any) -> Any:
            batch = indices[bounds[index] : bounds[index + 1]]
            weights = [variable.read_value() for variable in variables]
            with tf.GradientTape() as tape:
                tape.watch(weights)
                logits, state, penalties = self._model.stateless_call(
                    weights, state, tf.gather(x, batch), training=True, return_losses=True
                )
                loss = tf.reduce_mean(_cross_entropy(tf.gather(y, batch), logits))
                for penalty in penalties:
                    loss += tf.cast(tf.reduce_sum(penalty), loss.dtype)
            gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
            # Dense, so that every row of an Embedding keeps its pull to the anchor.
            gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
            drifts = [w - w0 for w, w0 in zip(weights, anchor, strict=True)] if proximal else []
            # Once nothing reads the old weights, they are updated in place and not copied.
            with tf.control_dependencies(gradients + drifts):
                descend(rates, gradients)
                if proximal:
                    descend(pulls, drifts)
            loss_sum += tf.cast(loss, tf.float64) * tf.cast(tf.size(batch), tf.float64)
            return index + 1, [tf.convert_to_tensor(value) for value in state], loss_sum

        def loop(proximal: bool, state: Any, loss_sum: Any) -> Any:
            steps = (tf.size(bounds) - 1) * tf.cast(tf.equal(mu > 0, proximal), tf.int32)
            return tf.while_loop(
                lambda index, *_: index < steps,
                lambda *carried: step(proximal, *carried),
                (0, state, loss_sum),
                parallel_iterations=1,
            )[1:]

        # One of the two loops takes no step. A tf.cond would deadlock the inline executor.
        return loop(True, *loop(False, state, loss_sum))

    def _score(self, weights: Any, state: Any, x: Any, y: Any) -> Any:
        self.traces += 1
        logits, _ = self._model.stateless_call(weights, state, x, training=False)
        hits = tf.argmax(logits, axis=1, output_type=tf.int32) == y
        losses = tf.cast(_cross_entropy(y, logits), tf.float64)
        return tf.math.count_nonzero(hits), tf.reduce_sum(losses)


def _cross_entropy(labels: Any, logits: Any) -> Any:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))
