"""Where Keras's normalising layers need help: stored constants, and batches that are too small."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from keras import layers

_uses_moving_statistics = ContextVar("moving statistics", default=False)


def over_batch_alone(model: Any) -> list[Any]:
    """The BatchNorm layers that train on vectors. Those on images and sequences have many values
    from each sample."""
    return [
        layer
        for layer in model._flatten_layers()
        if isinstance(layer, layers.BatchNormalization)
        and layer.built
        and layer.trainable
        and layer.input_spec.ndim == 2
    ]


def allow_moving_statistics(model: Any) -> None:
    """Makes those layers follow `moving_statistics`."""
    for layer in over_batch_alone(model):
        layer.call = partial(_batchnorm_call, layer.call)


@contextmanager
def moving_statistics(wanted: bool) -> Iterator[None]:
    """Those layers then normalise as in evaluation, and leave their statistics as they are."""
    before = _uses_moving_statistics.set(wanted)
    try:
        yield
    finally:
        _uses_moving_statistics.reset(before)


def _batchnorm_call(
    call: Callable[..., Any], inputs: Any, training: Any = None, **rest: Any
) -> Any:
    return call(inputs, training=False if _uses_moving_statistics.get() else training, **rest)


def follow_weights(model: Any) -> None:
    """Makes each adapted Normalization read its weights anew in every call. Keras copies them into
    constants, where no other weights would reach them."""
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
