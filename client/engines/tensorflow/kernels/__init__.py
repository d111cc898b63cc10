"""Quicker ways, on a CPU, to compute what some Keras layers compute."""

from functools import partial
from typing import Any

import keras

from fedpace.client.engines.tensorflow.kernels import convolution, lstm, normalization


def speed_up(model: Any) -> None:
    """Changes only how this instance computes: its weights and its config stay Keras's."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            speed_up(layer)
        elif not layer.built or layer.dtype_policy.name != "float32":
            continue
        elif convolution.suits(layer):
            layer.convolution_op = partial(convolution.convolve, layer.convolution_op)
        elif normalization.suits(layer):
            layer.call = normalization.fused_call(layer)
        elif lstm.suits(layer):
            layer.call = lstm.whole_sequence_call(layer)
