"""Models and builders that exist only in the caller's process."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import fedpace
from fedpace.api.model_files import ModelFiles
from fedpace.common.data.schema import Schema
from tests.support import toy
from tests.support.helpers import TIMEOUT, built, command, load_keras, record, table

load_keras()
import keras  # noqa: E402

NOTEBOOK = """
import sys
import fedpace

def build(shape, classes):
    from keras import Input, Sequential, layers
    return Sequential([Input(shape), layers.Dense(WIDTH), layers.Dense(classes)])

for WIDTH in (5, 6):
    try:
        keys = {"data.path": sys.argv[1], "model.name": build, "rounds": 1}
        fedpace.run(keys, out="run", resume=True)
    except fedpace.InputError as error:
        print(WIDTH, error)
"""


def assert_resumes_and_predicts(run, data):
    command("resume", run, "rounds=2")
    command("predict", run, data, "-o", run / "out.csv")
    hits = [row["prediction"] == row["label"] for row in table(run, "out")]
    assert np.mean(hits) == float(table(run, "rounds")[1]["test_accuracy"])


def test_a_builder_from_a_notebook(tmp_path, toy_data):
    arguments = [sys.executable, "-c", NOTEBOOK, toy_data]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("6 ") and "other settings (model.name)" in done.stdout
    assert int(table(tmp_path / "run", "rounds")[0]["bytes_up"]) == 5 * 4 * (5 * 5 + 6 * 3)
    assert_resumes_and_predicts(tmp_path / "run", toy_data)


class Doubling(keras.layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize("layer", [keras.layers.ReLU, Doubling])
def test_a_model_starts_from_its_weights_with_its_optimiser(train, toy_data, tmp_path, layer):
    model = keras.Sequential([keras.Input((4,)), layer(), keras.layers.Dense(3)])
    model.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(True))
    name = ModelFiles(tmp_path).name_of(model)
    assert name == ModelFiles(tmp_path).name_of(model)
    run = train(toy.settings(toy_data, model__name=name, rounds=0, train__lr=None))
    found = keras.saving.load_model(run / "model.keras", {"Doubling": Doubling})
    assert all(map(np.array_equal, found.get_weights(), model.get_weights()))
    assert record(run)["config"]["train"]["optimizer"] == "compiled"
    assert_resumes_and_predicts(run, toy_data)
    model.set_weights([2 * array for array in model.get_weights()])
    assert name != ModelFiles(tmp_path).name_of(model)


def test_what_cannot_be_passed_on_is_refused_with_a_remedy(tmp_path):
    lock = threading.Lock()
    with pytest.raises(fedpace.InputError, match=r"file\.py:build"):
        fedpace.run({"model.name": lambda *_: lock}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def rebuilt(given, folder):
    try:
        name = ModelFiles(folder).name_of(given)
    finally:
        keras.config.set_dtype_policy("float32")
    return built(name, Schema(kind="vector", shape=(4,), classes=3, default_model="softmax"))


def test_lora_and_the_dtype_policy_carry_over(tmp_path):
    def build(shape, classes):
        return keras.Sequential([keras.Input(shape), keras.layers.Dense(classes)])

    (model := build((4,), 3)).layers[0].enable_lora(2)
    assert all(map(np.array_equal, rebuilt(model, tmp_path).get_weights(), model.get_weights()))
    keras.config.set_dtype_policy("mixed_float16")
    assert rebuilt(build, tmp_path).layers[0].compute_dtype == "float16"


class Forgetful(keras.layers.Layer):
    factor = 1

    def call(self, x):
        return self.factor * x


def test_a_model_that_a_keras_file_cannot_hold_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((4,)), Forgetful(), keras.layers.Dense(3)])
    model.layers[0].factor = 25
    with pytest.raises(fedpace.InputError, match="changes its outputs"):
        rebuilt(model, tmp_path)
    model.save(tmp_path / "own.keras")
    with pytest.raises(fedpace.InputError, match=r"needs 'Forgetful'.*file\.py:build"):
        built(
            str(tmp_path / "own.keras"),
            Schema(kind="vector", shape=(4,), classes=3, default_model="mlp"),
        )
