"""Patches to Keras's normalisation layers, for very small batches and for stateless calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from keras import layers

_uses_moving_statistics = ContextVar("moving statistics", default=False)


def vector_batchnorms(model: Any) -> list[Any]:
    """Return the trainable BatchNorm layers whose inputs are vectors. They get one value from each
    sample, while those on images and sequences get many."""
    return [
        layer
        for layer in model._flatten_layers()
        if isinstance(layer, layers.BatchNormalization)
        and layer.built
        and layer.trainable
        and layer.input_spec.ndim == 2
    ]


def allow_moving_statistics(model: Any) -> None:
    """Patch the model's `vector_batchnorms` to obey `moving_statistics`."""
    for layer in vector_batchnorms(model):
        layer.call = partial(_batchnorm_call, layer.call)


@contextmanager
def moving_statistics(enabled: bool) -> Iterator[None]:
    """If enabled, make patched layers use their moving statistics and not update them."""
    token = _uses_moving_statistics.set(enabled)
    try:
        yield
    finally:
        _uses_moving_statistics.reset(token)


def _batchnorm_call(
    call: Callable[..., Any], inputs: Any, training: Any = None, **options: Any
) -> Any:
    return call(inputs, training=False if _uses_moving_statistics.get() else training, **options)


def track_normalization_weights(model: Any) -> None:
    """Patch each adapted Normalization layer to read its weights in every call. Keras copies them
    into constants, which a stateless call would not replace."""
    for layer in model._flatten_layers():
        if isinstance(layer, layers.Normalization) and layer.weights:
            layer.call = partial(_normalization_call, layer)


class _LayerProxy:
    """A proxy that takes the new constants, since threads share the layer itself."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _normalization_call(layer: Any, inputs: Any) -> Any:
    proxy = _LayerProxy(layer)
    type(layer).finalize_state(proxy)
    return type(layer).call(proxy, inputs)
