"""Made-up samples that are like a dataset's, on which to try a model where the data is not."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.seeding import stream


def trial_inputs(model: Any, schema: Schema, count: int) -> Any:
    """Fractions from 0 to 1, unless the model looks values up, to which those are all padding."""
    rng, shape = stream(0, "examination"), (count, *schema.input_shape)
    if schema.vocabulary:
        return rng.integers(len(schema.vocabulary), size=shape).astype(schema.input_dtype)
    fractions = rng.random(shape).astype(schema.input_dtype)
    limits = [layer.input_dim for layer in embeddings(model)]
    if not limits and all(map(_is_finite, keras.tree.flatten(model(fractions)))):
        return fractions
    highest = min([*limits, *filter(None, schema.id_ranges)], default=2) - 1
    return np.ceil(fractions * highest)


def embeddings(model: Any) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.Embedding)]


def _is_finite(outputs: Any) -> bool:
    return bool(ops.any(ops.isfinite(outputs)))
