"""What a model's outputs mean: their logits, their default loss, and how to tell which they are."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning.trial_inputs import trial_inputs
from fedpace.common.seeding import stream


class Head(Enum):
    LOGITS = "a logit for each class"
    SOFTMAX = "probabilities that sum to 1"
    SIGMOIDS = "a sigmoid for each class"
    LOGIT = "the logit of the second class"
    SIGMOID = "the probability of the second class"
    VALUE = "a value"

    @classmethod
    def plain(cls, schema: Schema) -> "Head":
        return cls.VALUE if schema.task == "regression" else cls.LOGITS

    @property
    def is_squashed(self) -> bool:
        return self in (Head.SOFTMAX, Head.SIGMOIDS, Head.SIGMOID)

    @property
    def is_one_unit(self) -> bool:
        return self in (Head.LOGIT, Head.SIGMOID, Head.VALUE)

    def logits(self, outputs: Any) -> Any:
        """One for each class, or in regression the value."""
        found = _matrix(outputs)
        if self.is_squashed and getattr(found, "_keras_logits", None) is not None:
            found = found._keras_logits
        elif self is Head.SOFTMAX:
            found = _log(found)
        elif self.is_squashed:
            found = _log(found) - _log(1 - found)
        two_classes = self in (Head.LOGIT, Head.SIGMOID)
        return ops.concatenate([ops.zeros_like(found), found], axis=1) if two_classes else found

    def losses(self, y: Any, outputs: Any) -> Any:
        """Each sample's cross-entropy or squared error."""
        found = _matrix(outputs)
        if self is Head.VALUE:
            return ops.square(found[:, 0] - y)
        if self.is_one_unit:
            column = ops.cast(y[:, None], "float32")
            return ops.binary_crossentropy(column, found, from_logits=not self.is_squashed)[:, 0]
        if self is Head.SOFTMAX:
            return ops.sparse_categorical_crossentropy(y, found)
        # A new tensor, or Keras would look behind a softmax that arithmetic 1 takes for logits.
        logits = ops.reshape(self.logits(outputs), (-1, found.shape[1]))
        return ops.sparse_categorical_crossentropy(y, logits, from_logits=True)


def head_of(name: str, model: Any, schema: Schema) -> Head:
    """By what the model gives, since a softmax may hide in any layer or function."""
    x = trial_inputs(model, schema, 16)
    width = _checked_width(name, model(x), len(x), schema)
    if schema.task == "regression" or schema.classes == 1:
        return Head.plain(schema)
    sums_to_one, seen = True, 0
    for changes in _shaken(model):
        with keras.StatelessScope(changes):
            outputs = ops.convert_to_numpy(_matrix(model(x)))
        outputs = outputs[np.isfinite(outputs).all(axis=1)]
        if ((outputs < 0) | (outputs > 1.001)).any():
            return Head.LOGIT if width == 1 else Head.LOGITS
        sums_to_one &= np.allclose(outputs.sum(axis=1), 1, atol=0.01)
        seen += len(outputs)
    if not seen:
        raise InputError(
            f"The model {name} gives only NaN or infinite outputs on made-up samples, so nothing "
            "shows whether they are logits or probabilities. Guard its divisions and logarithms."
        )
    return Head.SIGMOID if width == 1 else Head.SOFTMAX if sums_to_one else Head.SIGMOIDS


def _shaken(model: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Other weights. Untrained logits may lie from 0 to 1 by chance, but not under all of these."""
    yield []
    rng = stream(0, "shaking")
    floats = [(v, ops.convert_to_numpy(v)) for v in model.weights if "float" in v.dtype]
    # What is wholly positive may be a variance, and has to stay so.
    biases = [(v, value) for v, value in floats if value.ndim < 2 and not (value > 0).all()]
    noises = [4 * rng.standard_normal(value.shape) for _, value in biases]
    for sign in (1, -1):
        yield [(v, value + sign * noise) for (v, value), noise in zip(biases, noises, strict=True)]
    for variable, value in [pair for pair in floats if pair[1].ndim > 1][-3:]:
        shift = rng.standard_normal(value.shape[-1], np.float32)
        yield from ([(variable, sign * (4 * value + shift))] for sign in (1, -1))


def _checked_width(name: str, outputs: Any, count: int, schema: Schema) -> int:
    if len(flat := keras.tree.flatten(outputs)) != 1:
        raise InputError(
            f"The model {name} has {len(flat)} outputs, and fedpace needs one. Return only the "
            "prediction, and give any other loss to `add_loss`."
        )
    shape = tuple(getattr(flat[0], "shape", ()))
    if shape == (count, schema.classes):
        return schema.classes
    if schema.classes <= 2 and shape in ((count,), (count, 1)):
        return 1
    needed = f"one logit for each of its {schema.classes} classes, or a probability for each"
    needed = "one value, as from Dense(1)" if schema.task == "regression" else needed
    raise InputError(
        f"The model {name} does not fit the data: it gives outputs of shape {shape[1:]}, and "
        f"the data needs {needed}."
    )


def _matrix(outputs: Any) -> Any:
    (found,) = keras.tree.flatten(outputs)
    found = found if len(found.shape) == 2 else found[:, None]
    # Any new tensor would have lost the logits that Keras keeps beside a softmax.
    is_single = keras.backend.standardize_dtype(found.dtype) == "float32"
    return found if is_single else ops.cast(found, "float32")


def _log(chances: Any) -> Any:
    return ops.log(ops.maximum(chances, 1e-30))
