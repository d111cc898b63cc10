"""The zoo's models, and small datasets of each kind for them."""

import json
import random

import h5py
import numpy as np

from fedpace.common.data.dataset import Dataset
from fedpace.common.model.global_model import saved_model
from fedpace.common.plugins import Plugin
from fedpace.common.seeding import stream
from tests.support.helpers import ENGINE, ROOT

SCHEMAS = {
    "three": {"kind": "vector", "shape": [4], "classes": 3},
    "two": {"kind": "vector", "shape": [4], "classes": 2},
    "value": {"kind": "vector", "shape": [4], "classes": 1, "task": "regression"},
    "sequence": {"kind": "sequence", "shape": [3, 4], "classes": 3},
    "text": {"kind": "text", "shape": [4], "classes": 5, "vocabulary": list("abcde")},
}


def name(function):
    return f"{ROOT / 'tests/fixtures/zoo.py'}:{function}"


def write(folder, kind, sizes=(12,)):
    """Write a dataset whose test split equals its training split, and return all users' samples."""
    schema, rng = SCHEMAS[kind] | {"default_model": "softmax"}, np.random.default_rng(0)
    shape = sum(sizes), *schema["shape"]
    x = rng.integers(5, size=shape, dtype=np.int32) if kind == "text" else rng.normal(size=shape)
    x = x if kind == "text" else x.astype(np.float32)
    y = rng.integers(schema["classes"], size=len(x), dtype=np.int32)
    y = x[:, 0] * x[:, 1] if kind == "value" else y
    folder.mkdir(exist_ok=True)
    for split in ("train", "test"):
        with h5py.File(folder / f"{split}.h5", "w") as file:
            file.attrs.update(fedpace_format=2, fedpace_schema=json.dumps(schema))
            for user, rows in enumerate(np.split(np.arange(len(x)), np.cumsum(sizes)[:-1])):
                file[f"examples/{user}/{'tokens' if kind == 'text' else 'x'}"] = x[rows]
                file[f"examples/{user}/label"] = y[rows]
    return x, y


def fresh(function, data):
    """Build a model with Keras alone, seeded as a run with seed 0 seeds it."""
    import keras

    schema = Dataset.open(data).schema
    random.seed(int(stream(0, "model").integers(2**31)))
    try:
        model = Plugin.named(name(function)).load("model")(schema.input_shape, schema.classes)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    model(np.zeros((1, *schema.input_shape), schema.input_dtype))
    return model


def trained(function, data, run):
    model = fresh(function, data)
    model.load_weights(saved_model(run))
    return model


def take_steps(model, steps, *batch):
    """Take the steps of `fit` on one batch, without its slow input pipeline."""
    # JAX compiles each eager op, which is slower than compiling the whole step.
    model.run_eagerly, model.jit_compile = ENGINE != "jax", ENGINE == "jax"
    for _ in range(steps):
        model.train_on_batch(*batch)
