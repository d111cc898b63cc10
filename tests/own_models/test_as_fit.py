"""With one user and full batches, a run ends in the weights that Keras's `fit` gives."""

import itertools

import numpy as np
import pytest

import fedpace
from fedpace.server.storage import checkpoint
from tests.support import toy, zoo
from tests.support.helpers import ENGINE, command, load_keras, record, table

load_keras()
import keras  # noqa: E402
from keras import losses, optimizers  # noqa: E402

LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)
PROBABILITIES, COMPILED = "sparse_categorical_crossentropy", None
# The data, and the loss with which a user of `fit` would compile the model.
JAX = pytest.mark.also_on_jax
ZOO = {
    "shared_and_softmax": ("three", PROBABILITIES),
    "lora_and_softmax_layer": ("three", PROBABILITIES),
    "adapted_and_nested_softmax": ("three", PROBABILITIES),
    "add_loss_and_softmax_by_hand": ("three", PROBABILITIES),
    "regularisers_and_log_softmax": ("three", LOGITS),
    "sigmoids": ("three", PROBABILITIES),
    "one_logit": ("two", losses.BinaryCrossentropy(from_logits=True)),
    "frozen_and_one_sigmoid": ("two", "binary_crossentropy"),
    "nested_sigmoid": ("two", "binary_crossentropy"),
    "focal": ("three", COMPILED),
    "binary_focal": ("two", COMPILED),
    "subclass_and_weighted_smooth_loss": ("three", COMPILED),
    "hinge": ("two", COMPILED),
    "batchnorm_and_loss_function": ("three", COMPILED),
    "value": ("value", "mse"),
    "huber": ("value", COMPILED),
    "attention_and_compute_loss": ("sequence", COMPILED),
    "compute_loss_with_super": ("three", LOGITS),
    "constraints": ("three", LOGITS),
    "gru": ("sequence", PROBABILITIES),
    "masked_tokens": ("text", LOGITS),
    "masked_mean": ("text", LOGITS),
    "mixed_float16": ("three", PROBABILITIES),
    "mixed_bfloat16": ("three", LOGITS),
}
ONE_HOT = ("focal", "subclass_and_weighted_smooth_loss")
# Half precision rounds a batch's sums otherwise in another order of the samples.
TOLERANCES = {"mixed_float16": 1e-3, "mixed_bfloat16": 5e-3}


def fitted(function, data, samples, optimizer, loss, **options):
    model, (x, y) = zoo.fresh(function, data), samples
    start, y = model.get_weights(), np.eye(3)[y] if function in ONE_HOT else y
    weight = model._compile_loss and model._compile_loss._user_loss_weights
    optimizer, loss = optimizer or model.optimizer, loss or getattr(model, "loss", None)
    model.compile(optimizer, loss, weight, run_eagerly=ENGINE != "jax")
    if options:
        model.fit(x, y, batch_size=len(x), epochs=4, verbose=0, **options)
    else:
        zoo.take_steps(model, 4, x, y)
    assert max(np.abs(a - b).max() for a, b in zip(start, model.get_weights(), strict=True)) > 0.02
    return model


def assert_ends_in(run, model, tolerance=2e-6):
    """A checkpoint lacks the frozen weights, which no model here mixes with statistics."""
    ours = checkpoint.read(run / "checkpoint.npz").weights
    theirs = model.trainable_weights if record(run)["frozen_sha256"] else model.weights
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected.numpy(), atol=tolerance, err_msg=expected.path)


def settings(data, function, **changes):
    # It holds all 12 samples, and is the size that a node's trial step has compiled already.
    base = {"model__name": zoo.name(function), "train__batch_size": 20}
    return toy.settings(data, train__clients_per_round=1, **base, **changes)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=JAX) if f in ("focal", "constraints") else f for f in ZOO]
)
def test_the_zoo(on_keras, tmp_path, caplog, function):
    if (function, ENGINE) == ("sigmoids", "jax"):
        pytest.skip("here fit differs between backends, and both engines follow TensorFlow's")
    kind, loss = ZOO[function]
    samples = zoo.write(tmp_path, kind)
    run = on_keras(settings(tmp_path, function, rounds=2, train__epochs=2, train__lr=0.2))
    model = fitted(function, tmp_path, samples, optimizers.SGD(0.2), loss)
    assert_ends_in(run, model, TOLERANCES.get(function, 2e-6))
    assert all("get_config" in note or "one at a time" in note for note in record(run)["notes"])
    assert "AutoGraph could not" not in caplog.text
    assert keras.mixed_precision.global_policy().name == "float32"

    x, y = samples
    outputs = keras.ops.convert_to_numpy(model(x))
    np.testing.assert_allclose(
        zoo.trained(function, tmp_path, run)(x), outputs, atol=10 * TOLERANCES.get(function, 1e-6)
    )
    if kind != "value":
        threshold = 0.5 if record(run)["outputs"] == "sigmoid" else 0
        predicted = outputs[:, 0] > threshold if outputs.shape[1] == 1 else outputs.argmax(axis=1)
        accuracy = float(table(run, "rounds")[-1]["test_accuracy"])
        assert accuracy == pytest.approx((predicted == y).mean())


@pytest.mark.parametrize(
    ("function", "changes", "options"),
    [
        pytest.param("constraints", {}, {}, marks=JAX),
        (
            "plain",
            {"weight_decay": 0.5, "clip": 0.1},
            {"weight_decay": 0.5, "global_clipnorm": 0.1},
        ),
    ],
)
def test_adam(on_keras, tmp_path, function, changes, options):
    samples, train = zoo.write(tmp_path, "three"), {"optimizer": "adam", "epochs": 4, "lr": 0.02}
    changes = {f"train__{key}": value for key, value in (train | changes).items()}
    run = on_keras(settings(tmp_path, function, rounds=1, **changes))
    assert_ends_in(
        run, fitted(function, tmp_path, samples, optimizers.Adam(0.02, **options), LOGITS)
    )


@pytest.mark.parametrize("name", [pytest.param("adamw", marks=JAX), "nadam", "momentum"])
def test_the_compiled_optimiser(on_keras, tmp_path, name):
    samples, function = zoo.write(tmp_path, "three"), f"with_{name}"
    run = on_keras(settings(tmp_path, function, rounds=1, train__epochs=4, train__lr=None))
    assert_ends_in(run, fitted(function, tmp_path, samples, COMPILED, COMPILED), 1e-5)
    assert not record(run)["notes"]


def test_a_rate_among_the_keys_sets_the_compiled_optimiser_aside(on_keras, tmp_path):
    samples = zoo.write(tmp_path, "three")
    run = on_keras(settings(tmp_path, "with_adam", rounds=1, train__epochs=4, train__lr=0.2))
    assert_ends_in(run, fitted("with_adam", tmp_path, samples, optimizers.SGD(0.2), COMPILED))
    assert "in place of the model's compiled Adam" in record(run)["notes"][0]


def test_a_replay_with_another_model_takes_that_ones_optimiser(train, tmp_path):
    zoo.write(tmp_path, "three")
    runs = {
        n: train(settings(tmp_path, n, rounds=1, train__lr=None)) for n in ("plain", "with_adam")
    }
    for first, second in itertools.permutations(runs):
        command("replay", runs[first], f"model.name={zoo.name(second)}", "-o", tmp_path / first)
        assert record(tmp_path / first)["model_sha256"] == record(runs[second])["model_sha256"]


@pytest.mark.parametrize(
    ("function", "is_weighted", "classes"),
    [
        ("focal", True, "2:5"),
        ("loss_function", False, "balanced"),
        pytest.param("regularisers", True, "1,0,3", marks=JAX),
    ],
)
def test_sample_and_class_weights(on_keras, tmp_path, function, is_weighted, classes):
    (x, y), weights = zoo.write(tmp_path, "three"), np.linspace(0, 3, 12) if is_weighted else None
    arrays = {"x_train": x, "y_train": y, "x_test": -x, "y_test": y}
    arrays |= {"sample_weight_train": weights, "sample_weight_test": weights} if is_weighted else {}
    data = fedpace.prepare(arrays, tmp_path / "data", users=1).path
    keys = {"train__class_weight": classes, "train__epochs": 4, "train__lr": 0.2}
    run = on_keras(settings(data, function, rounds=1, **keys))
    # "balanced" is scikit-learn's formula. Keras takes one kind of weight at a time.
    by_class = {"2:5": [1, 1, 5], "1,0,3": [1, 0, 3], "balanced": 12 / (3 * np.bincount(y))}
    by_class = np.array(by_class.get(classes, [1, 1, 1]), float)
    options = {"class_weight": dict(enumerate(by_class))}
    options = {"sample_weight": weights * by_class[y]} if is_weighted else options
    loss = LOGITS if function == "regularisers" else COMPILED
    assert_ends_in(run, fitted(function, data, (x, y), optimizers.SGD(0.2), loss, **options))
