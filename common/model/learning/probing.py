"""Calling a model on synthetic samples, to learn how it behaves without any real data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.model.learning import wiring
from fedpace.common.seeding import stream


def synthetic_inputs(model: Any, schema: Schema, count: int) -> Any:
    """Return random inputs from 0 to 1, or random ids if the model looks its inputs up, since it
    would take every fraction for padding."""
    rng, shape = stream(0, "examination"), (count, *schema.input_shape)
    if schema.vocabulary:
        return rng.integers(len(schema.vocabulary), size=shape).astype(schema.input_dtype)
    fractions = rng.random(shape).astype(schema.input_dtype)
    limits = [layer.input_dim for layer in embeddings(model)]
    if not limits and all(
        ops.any(ops.isfinite(y)) for y in keras.tree.flatten(wiring.call(model, schema, fractions))
    ):
        return fractions
    highest = min([*limits, *filter(None, schema.id_ranges)], default=2) - 1
    return np.ceil(fractions * highest)


def synthetic_samples(model: Any, schema: Schema) -> tuple[Any, Any]:
    """Return a small batch of inputs and labels, as tensors."""
    # Never as many as there are classes, or labels of the wrong form could still fit.
    count = 4 + (schema.classes == 4)
    shape = count, *schema.label_shape
    y: Any = np.indices(shape).sum(axis=0) % (2 if schema.task == "multilabel" else schema.classes)
    y = stream(0, "examination").random(shape) if schema.has_float_labels else y
    for target, span in schema.label_spans if schema.targets else ():
        if target.categories:
            y[:, span] = np.arange(count)[:, None] % target.width == np.arange(target.width)
    x = synthetic_inputs(model, schema, count)
    return ops.convert_to_tensor(x), ops.convert_to_tensor(y.astype(schema.target_dtype))


def embeddings(model: Any) -> list[Any]:
    """Return the model's Embedding layers, including nested ones."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.Embedding)]


def probe_scope(model: Any) -> Any:
    """Return a scope in which calling the model changes no variable."""
    # Regularisers find only those weights that a scope was given.
    values = [(variable, variable.value) for variable in model.trainable_variables]
    return keras.StatelessScope(values, collect_losses=True)


@contextmanager
def intercept_calls(model: Any, layers: list[Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Enter a `probe_scope` in which these layers call `wrapper(layer, call, *arguments)`."""
    with ExitStack() as stack, probe_scope(model):
        for layer in layers:
            stack.enter_context(patch.dict(vars(layer), call=partial(wrapper, layer, layer.call)))
        yield


def layers_in_call_order(model: Any, schema: Schema) -> list[Any]:
    """Return the layers by when their last call ends. Those that are never called come first."""
    layers, finished = list(model._flatten_layers(include_self=False)), list[int]()

    def record(layer: Any, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        outputs = call(*args, **options)
        finished.append(id(layer))
        return outputs

    with intercept_calls(model, layers, record):
        wiring.call(model, schema, synthetic_samples(model, schema)[0])
    order = {layer: index for index, layer in enumerate(finished)}
    return sorted(layers, key=lambda layer: order.get(id(layer), -1))
