"""Keras's Normalization copies its weights into constants, where no other weights reach them."""

from functools import partial
from typing import Any

from keras import layers


def follow_weights(model: Any) -> None:
    """Makes each adapted one read its weights anew in every call."""
    for layer in model._flatten_layers():
        if isinstance(layer, layers.Normalization) and layer.weights:
            layer.call = partial(_call, layer)


class _View:
    """Takes the new constants, so that the layer, which threads share, keeps its own."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _call(layer: Any, inputs: Any) -> Any:
    view = _View(layer)
    type(layer).finalize_state(view)
    return type(layer).call(view, inputs)
