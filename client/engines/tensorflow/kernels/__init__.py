"""Faster CPU implementations of some Keras layers.

They replace methods of one model instance, whose weights and config stay as Keras made them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedpace.client.engines.tensorflow.kernels import convolution, lstm

# Wider Dense layers gain nothing.
MAX_NARROW_UNITS = 64
FEWEST_STRIDED_CHANNELS = 8
# With fewer multiplications for a sample, even oneDNN's reference code takes well under 1 ms.
FEWEST_PADDED_PRODUCTS = 2**14


def speed_up(model: Any) -> None:
    """Patch the model's Conv2D, BatchNormalization and LSTM layers that have a faster kernel."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            speed_up(layer)
        elif not layer.built or layer.dtype_policy.name != "float32":
            continue
        elif convolution.supports(layer):
            layer.convolution_op = partial(convolution.convolve, layer.convolution_op)
        elif _is_image_batchnorm(layer):
            layer.call = _fused_batchnorm_call(layer)
        elif lstm.supports(layer):
            layer.call = lstm.whole_sequence_call(layer)


def avoid_strided_pointwise(model: Any) -> None:
    """Patch strided 1x1 convolutions of few channels, such as a narrow ResNet's shortcuts. oneDNN
    corrupts the heap in their gradient, so they skip the positions first."""
    for layer in model._flatten_layers():
        is_convolution = (
            isinstance(layer, keras.layers.Conv1D | keras.layers.Conv2D) and layer.built
        )
        if (
            is_convolution
            and max(layer.kernel_size) == layer.groups == 1 < max(layer.strides)
            and layer.kernel.shape[-2] < FEWEST_STRIDED_CHANNELS
            and layer.data_format == "channels_last"
        ):
            index = slice(None), *(slice(None, None, stride) for stride in layer.strides)
            layer.convolution_op = partial(_pointwise, index)


def avoid_single_convolutions(model: Any) -> None:
    """Patch convolutions to pad a batch of one sample to two. For one, TensorFlow keeps the kernel
    in a layout for which oneDNN has only its reference code, which is 300 times slower."""
    plain = keras.layers.Conv1D.call, keras.layers.Conv2D.call, keras.layers.Conv3D.call
    for layer in model._flatten_layers():
        if type(layer).call in plain and layer.built:
            layer.call = partial(_on_two_or_more, layer.call, math.prod(layer.kernel.shape))


def _on_two_or_more(call: Callable[[Any], Any], weights: int, inputs: Any) -> Any:
    positions = inputs.shape[1:-1].num_elements()
    if positions and positions * weights < FEWEST_PADDED_PRODUCTS:
        return call(inputs)
    # Neither operation copies a larger batch.
    rows, others = tf.shape(inputs)[0], len(inputs.shape) - 1
    padded = tf.pad(inputs, [[0, tf.maximum(0, 2 - rows)], *[[0, 0]] * others])
    y = call(tf.ensure_shape(padded, [None, *inputs.shape[1:]]))
    kept = tf.slice(y, [0] * (others + 1), [rows, *[-1] * others])
    return tf.ensure_shape(kept, [inputs.shape[0], *y.shape[1:]])


def _pointwise(index: tuple[slice, ...], x: Any, kernel: Any) -> Any:
    return keras.ops.conv(x[index], kernel)


def speed_up_narrow_dense(model: Any) -> None:
    """Patch narrow Dense layers for XLA, whose fastest matrix product takes no transposed input."""
    for layer in model._flatten_layers():
        if type(layer) is keras.layers.Dense and layer.units <= MAX_NARROW_UNITS and layer.use_bias:
            layer.call = partial(_dense_call, layer, layer.call)


def _is_image_batchnorm(layer: Any) -> bool:
    return (
        type(layer) is keras.layers.BatchNormalization
        and layer.input_spec.ndim == 4
        and layer.axis in (-1, 3)
        and layer.scale
        and layer.center
        and not layer.renorm
    )


def _fused_batchnorm_call(layer: Any) -> Callable[..., Any]:
    """Return a `call` that uses one fused op, where Keras takes some twenty passes over a batch."""
    original = layer.call

    def call(inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if mask is not None or not (training and layer.trainable):
            return original(inputs, training=training, mask=mask)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, layer.gamma, layer.beta, epsilon=layer.epsilon
        )
        # The op reports the unbiased variance, and Keras keeps the biased one.
        count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
        variance = variance * (count - 1) / count
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
        return outputs

    return call


def _dense_call(layer: Any, original: Any, inputs: Any, training: bool | None = None) -> Any:
    # Only the compiled loop has batches of a known size.
    if len(inputs.shape) != 2 or inputs.shape[0] is None:
        return original(inputs)
    return layer.activation(_matmul(inputs, tf.convert_to_tensor(layer.kernel)) + layer.bias)


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _matmul(x: Any, kernel: Any) -> Any:
    def gradients(upstream: Any) -> Any:
        # Without the barrier XLA would fold the transposition back into the product.
        (transposed,) = xla.optimization_barrier(tf.transpose(x))
        return tf.matmul(upstream, kernel, transpose_b=True), transposed @ upstream

    return x @ kernel, gradients
