"""Building a model, built in or from a user's file, and checking that it fits the data."""

import random
import re
import threading
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from common.architectures import ARCHITECTURES
from common.environment import load_tensorflow
from common.errors import InputError
from common.own_code import load_module, source_digest
from common.schema import Schema
from common.seeding import stream

# Keras seeds its initialisers from the process's global generators.
_building = threading.Lock()

_FRAMES = re.compile(r'\x1b\[\d+m|^.*\(most recent call last\):$|^\s*File ".*(\n {4}.*)*', re.M)


class ModelId(BaseModel):
    """How a server names a model to its nodes: never by a path that they would open."""

    model_config = ConfigDict(frozen=True)

    name: str
    """A built-in model, or the function in a user's file."""
    source_sha256: str | None = None
    """Of that file, which may have any name on each machine."""

    @classmethod
    def of(cls, name: str) -> Self:
        if name in ARCHITECTURES:
            return cls(name=name)
        path, function = split_name(name)
        return cls(name=function, source_sha256=source_digest(path, "model"))


def split_name(name: str) -> tuple[Path, str]:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"A model of your own is written file.py:build, not {name}.")
    return Path(file), function


def check_kind(name: str, schema: Schema) -> None:
    if name in ARCHITECTURES and schema.kind not in ARCHITECTURES[name].kinds:
        raise InputError(
            f"The model {name} does not fit this data, which is {schema}. "
            f"Try model.name={schema.default_model}."
        )


def build_model(name: str, schema: Schema, seed: int) -> Any:
    check_kind(name, schema)
    load_tensorflow()
    import keras

    with _building:
        callers_state = random.getstate(), np.random.get_state()
        keras.utils.set_random_seed(int(stream(seed, "model").integers(2**31)))
        try:
            builtin = ARCHITECTURES.get(name)
            model = builtin.build(schema) if builtin else _build_own(name, schema)
            logits = model(np.zeros((2, *schema.input_shape), schema.input_dtype))
            # A model that cannot be saved should fail now, not after the last round.
            keras.saving.serialize_keras_object(model)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The model {name} fails on {schema}: {gist(error)}") from error
        finally:
            random.setstate(callers_state[0])
            np.random.set_state(callers_state[1])
    _check_output(name, model, logits, schema)
    return model


def gist(error: BaseException) -> str:
    """One line of an exception, without the frames that Keras and TensorFlow put around it."""
    text = _FRAMES.sub("", str(error).split("Arguments received by")[0])
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"


def _build_own(name: str, schema: Schema) -> Any:
    import keras

    path, function = split_name(name)
    module = load_module(path, "model")
    if not hasattr(module, function):
        raise InputError(f"{path} has no function {function}(input_shape, num_classes).")
    model = getattr(module, function)(schema.input_shape, schema.classes)
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} must return a Keras model, not {type(model).__name__}.")
    return model


def _check_output(name: str, model: Any, logits: Any, schema: Schema) -> None:
    import keras

    shape = tuple(getattr(logits, "shape", ()))
    if shape != (2, schema.classes):
        raise InputError(
            f"The model {name} does not fit the data: it gives outputs of shape {shape[1:]}, and "
            f"the data needs one logit for each of its {schema.classes} classes."
        )
    last = model.layers[-1] if model.layers else None
    squashes = getattr(last, "activation", None) is keras.activations.softmax
    if squashes or isinstance(last, keras.layers.Softmax):
        raise InputError(f"The model {name} must give logits. Remove its final softmax.")
    if not model.trainable_weights:
        raise InputError(f"The model {name} has no trainable weights.")
