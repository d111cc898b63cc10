"""BatchNorm on images as one fused op, where Keras takes some twenty passes over the batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def suits(layer: Any) -> bool:
    return (
        type(layer) is keras.layers.BatchNormalization
        and layer.input_spec.ndim == 4
        and layer.axis in (-1, 3)
        and layer.scale
        and layer.center
        and not layer.renorm
    )


def fused_call(layer: Any) -> Callable[..., Any]:
    plain = layer.call

    def call(inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if mask is not None or not (training and layer.trainable):
            return plain(inputs, training=training, mask=mask)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, layer.gamma, layer.beta, epsilon=layer.epsilon
        )
        # The op reports the unbiased variance, and Keras keeps the plain one.
        count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
        statistics = (
            (layer.moving_mean, mean),
            (layer.moving_variance, variance * (count - 1) / count),
        )
        for moving, value in statistics:
            moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
        return outputs

    return call
