"""Reading what a layer inside a model gives, for an objective."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from fedpace.common.data.schema import Schema
from fedpace.common.errors import suggest
from fedpace.common.model.learning.probing import layers_in_call_order

_recorded: ContextVar[dict[int, Any] | None] = ContextVar("layer outputs", default=None)


class LayerOutputs:
    """A model's layers, by name or by their index from the end among those that have weights."""

    def __init__(self, model: Any, schema: Schema) -> None:
        self._layers, self._lock = layers_in_call_order(model, schema), threading.Lock()

    def during(self, name: str | float, call_model: Callable[[], Any]) -> Any:
        """Call the model, and return that layer's last output."""
        layer, outputs = self._named(name), dict[int, Any]()
        with self._lock:
            # An engine may have replaced the method since the last time.
            if getattr(layer.call, "func", None) is not _recording:
                layer.call = partial(_recording, id(layer), layer.call)
        token = _recorded.set(outputs)
        try:
            call_model()
        finally:
            _recorded.reset(token)
        if id(layer) not in outputs:
            raise ValueError(f"the model never calls its layer {layer.name}")
        return outputs[id(layer)]

    def _named(self, name: str | float) -> Any:
        names = [layer.name for layer in self._layers]
        counted = [layer for layer in self._layers if layer._trainable_variables]
        if name in range(-len(counted), 0):
            return counted[int(name)]
        if names.count(name) == 1:
            return self._layers[names.index(name)]
        if isinstance(name, str):
            raise ValueError(f"the model has no single layer {name!r}. {suggest(name, names)}")
        raise ValueError(
            f"the model has no layer {name:g}, since those with weights count from -{len(counted)} "
            "to -1. Give one of those, or use a model with hidden layers, such as model.name=mlp"
        )


def _recording(key: int, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    output = call(*args, **options)
    if (outputs := _recorded.get()) is not None:
        outputs[key] = output
    return output
