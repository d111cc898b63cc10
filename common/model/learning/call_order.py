"""The order in which a model calls its layers, which need not be that of its weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from common.data.schema import Schema
from common.model.learning.traits import trial_samples, trial_scope


def in_call_order(model: Any, schema: Schema) -> list[Any]:
    """By the end of each one's last call. Those that are never called come first."""
    layers, ended = list(model._flatten_layers(include_self=False)), list[int]()

    def noting(layer: Any, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        outputs = call(*args, **options)
        ended.append(id(layer))
        return outputs

    with ExitStack() as stack, trial_scope(model):
        for layer in layers:
            stack.enter_context(patch.dict(vars(layer), call=partial(noting, layer, layer.call)))
        model(trial_samples(model, schema)[0])
    turns = {layer: turn for turn, layer in enumerate(ended)}
    return sorted(layers, key=lambda layer: turns.get(id(layer), -1))
