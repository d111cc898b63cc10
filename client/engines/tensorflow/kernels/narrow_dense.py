"""A narrow Dense layer under XLA, whose quickest matrix product takes no transposed input."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

# Wider layers gain nothing.
MOST_UNITS = 64


def speed_up(model: Any) -> None:
    for layer in model._flatten_layers():
        if type(layer) is keras.layers.Dense and layer.units <= MOST_UNITS and layer.use_bias:
            layer.call = partial(_call, layer, layer.call)


def _call(layer: Any, plain: Any, inputs: Any, training: bool | None = None) -> Any:
    # Only the compiled loop has batches of a known size.
    if len(inputs.shape) != 2 or inputs.shape[0] is None:
        return plain(inputs)
    return layer.activation(_product(inputs, tf.convert_to_tensor(layer.kernel)) + layer.bias)


def _with_gradient(x: Any, kernel: Any) -> Any:
    def gradients(upstream: Any) -> Any:
        # Without the barrier XLA would fold the transposition back into the product.
        (transposed,) = xla.optimization_barrier(tf.transpose(x))
        return tf.matmul(upstream, kernel, transpose_b=True), transposed @ upstream

    return x @ kernel, gradients


_product = tf.custom_gradient(_with_gradient)
