"""Building a Keras model, built in or from a user's file, and checking that it fits the data."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.data.schema import Schema
from common.errors import InputError, RunError
from common.model.architectures import ARCHITECTURES
from common.model.identity import check_kind
from common.model.tensorflow_setup import load_tensorflow
from common.model.weights import Trainable, Weights
from common.own_code import OwnCode, blaming
from common.seeding import stream

# Keras seeds its initialisers from the process's global generators.
_building = threading.Lock()


class KerasModel:
    """The server's `GlobalModel`."""

    def __init__(self, name: str, schema: Schema, seed: int) -> None:
        load_tensorflow()
        import keras

        with keras.device("cpu"):
            self._name, self.model = name, build_model(name, schema, seed)
        self.trainable = trainable_of(self.model)

    def initial_weights(self) -> Weights:
        weights: Weights = self.model.get_weights()
        return weights

    def save(self, weights: Weights, path: Path) -> None:
        with blaming(f"The model {self._name} cannot be saved", self._name, RunError, (OSError,)):
            self.model.set_weights(weights)
            self.model.save(path)


def build_model(name: str, schema: Schema, seed: int) -> Any:
    check_kind(name, schema)
    load_tensorflow()
    import keras

    failure = f"The model {name} fails on {schema}"
    with _seeded(seed):
        build = _builder(name)
        with blaming(failure, name):
            model = build(schema)
        if not isinstance(model, keras.Model):
            raise InputError(f"{name} must return a Keras model, not {type(model).__name__}.")
        with blaming(failure, name):
            logits = model(np.zeros((2, *schema.input_shape), schema.input_dtype))
            # A model that cannot be saved should fail now, not after the last round.
            keras.saving.serialize_keras_object(model)
    _check_output(name, model, logits, schema)
    return model


def trainable_of(model: Any) -> Trainable:
    position = {id(variable): index for index, variable in enumerate(model.weights)}
    shapes = {position[id(v)]: tuple(v.shape) for v in model.trainable_variables}
    return Trainable(shapes, len(model.weights))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    import keras

    with _building:
        callers_state = random.getstate(), np.random.get_state()
        keras.utils.set_random_seed(int(stream(seed, "model").integers(2**31)))
        try:
            yield
        finally:
            random.setstate(callers_state[0])
            np.random.set_state(callers_state[1])


def _builder(name: str) -> Callable[[Schema], Any]:
    if not (code := OwnCode.named(name)):
        return ARCHITECTURES[name].build
    if (function := code.load("model")) is None:
        raise InputError(f"{code.file} has no function {code.member}(input_shape, num_classes).")
    return lambda schema: function(schema.input_shape, schema.classes)


def _check_output(name: str, model: Any, logits: Any, schema: Schema) -> None:
    import keras

    shape = tuple(getattr(logits, "shape", ()))
    if shape != (2, schema.classes):
        needed = f"one logit for each of its {schema.classes} classes"
        needed = "one value, as from Dense(1)" if schema.task == "regression" else needed
        raise InputError(
            f"The model {name} does not fit the data: it gives outputs of shape {shape[1:]}, and "
            f"the data needs {needed}."
        )
    last = model.layers[-1] if model.layers else None
    squashes = getattr(last, "activation", None) is keras.activations.softmax
    if squashes or isinstance(last, keras.layers.Softmax):
        raise InputError(f"The model {name} must give logits. Remove its final softmax.")
    if not model.trainable_weights:
        raise InputError(f"The model {name} has no trainable weights.")
