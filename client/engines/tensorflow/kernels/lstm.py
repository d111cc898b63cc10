"""An LSTM whose loops hold only what depends on the previous step.

The input's projection and the weights' gradients are each one large product over all steps.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def supports(layer: Any) -> bool:
    """Return whether a layer is a standard LSTM, which `whole_sequence_call` can replace."""
    return (
        type(layer) is keras.layers.LSTM
        and layer.activation is keras.activations.tanh
        and layer.recurrent_activation is keras.activations.sigmoid
        and layer.use_bias
        and not (layer.dropout or layer.recurrent_dropout)
        and not (layer.go_backwards or layer.stateful or layer.return_state)
    )


def whole_sequence_call(layer: Any) -> Callable[..., Any]:
    """Return a faster `call` for the layer. It uses Keras's for a mask or an initial state."""
    original, cell = layer.call, layer.cell

    def call(
        sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False
    ) -> Any:
        _, length, features = sequences.shape
        if initial_state is not None or mask is not None or length is None:
            return original(sequences, initial_state=initial_state, mask=mask, training=training)
        x = tf.reshape(tf.transpose(sequences, (1, 0, 2)), (-1, features))
        projected = tf.nn.bias_add(tf.matmul(x, cell.kernel), cell.bias)
        projected = tf.reshape(projected, (length, -1, 4 * cell.units))
        outputs = _recur(projected, tf.convert_to_tensor(cell.recurrent_kernel))
        return tf.transpose(outputs, (1, 0, 2)) if layer.return_sequences else outputs[-1]

    return call


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _recur(projected: Any, kernel: Any) -> Any:
    length, units = projected.shape[0], kernel.shape[0]
    zeros = tf.zeros((tf.shape(projected)[1], units))

    def forward(previous: Any, current: Any) -> Any:
        h, c, *_ = previous
        i, f, g, o = tf.split(current + tf.matmul(h, kernel), 4, axis=1)
        i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
        c = f * c + i * g
        tanh_c = tf.tanh(c)
        return o * tanh_c, c, tanh_c, i, f, g, o

    h, c, tanh_c, i, f, g, o = tf.scan(forward, projected, (zeros,) * 7, parallel_iterations=1)

    def gradient(upstream: Any) -> Any:
        h_before, c_before = (tf.concat([zeros[None], part[:-1]], axis=0) for part in (h, c))
        transposed = tf.transpose(kernel)
        sigmoid, tanh = tf.raw_ops.SigmoidGrad, tf.raw_ops.TanhGrad

        def backward(after: Any, current: Any) -> Any:
            (dh, dc, _), (upstream, c_before, tanh_c, i, f, g, o) = after, current
            dh += upstream
            dc += tanh(y=tanh_c, dy=dh * o)
            gates = [sigmoid(y=i, dy=dc * g), sigmoid(y=f, dy=dc * c_before), tanh(y=g, dy=dc * i)]
            gates = tf.concat([*gates, sigmoid(y=o, dy=dh * tanh_c)], axis=1)
            return tf.matmul(gates, transposed), dc * f, gates

        steps = tf.convert_to_tensor(upstream), c_before, tanh_c, i, f, g, o
        start = zeros, zeros, tf.tile(zeros, (1, 4))
        gates = tf.scan(backward, steps, start, parallel_iterations=1, reverse=True)[2]
        flat = tf.reshape(h_before, (-1, units)), tf.reshape(gates, (-1, 4 * units))
        return gates, tf.matmul(*flat, transpose_a=True)

    return tf.ensure_shape(h, (length, None, units)), gradient
