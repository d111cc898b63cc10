"""The quick kernels against Keras's own layers."""

import numpy as np
import pytest

from fedpace.client import training
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.backends import load_tensorflow
from fedpace.common.model.identity import ModelId
from fedpace.common.protocol.messages import EngineId, ModelSpec
from fedpace.common.protocol.training import TrainRequest

load_tensorflow()
import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers  # noqa: E402

from fedpace.client.engines.tensorflow.engine import TensorFlowEngine  # noqa: E402
from fedpace.client.engines.tensorflow.kernels import (  # noqa: E402
    avoid_single_convolutions,
    avoid_strided_pointwise,
    speed_up,
)
from fedpace.common.model.learning.compiled_metrics import CompiledMetrics  # noqa: E402
from fedpace.common.model.learning.heads import Head  # noqa: E402
from fedpace.common.model.learning.learner import Learner  # noqa: E402
from fedpace.common.model.learning.properties import ModelProperties  # noqa: E402

CASES = {
    "the cnn's convolution": ((14, 14, 32), lambda: layers.Conv2D(64, 5, padding="same")),
    "odd sides": ((7, 10, 16), lambda: layers.Conv2D(17, (7, 5), padding="same")),
    "a map smaller than the kernel": ((1, 2, 16), lambda: layers.Conv2D(16, 5, padding="same")),
    "a strided one": ((9, 9, 16), lambda: layers.Conv2D(8, 3, 2, activation="relu")),
    "a causal one": ((40, 16), lambda: layers.Conv1D(16, 3, padding="causal")),
    "batchnorm": ((3, 2, 5), lambda: layers.BatchNormalization(momentum=0.6)),
    "batchnorm of one pixel": ((1, 1, 5), lambda: layers.BatchNormalization(epsilon=0.1)),
    "lstm": ((6, 3), lambda: layers.LSTM(4)),
    "lstm sequences": ((6, 3), lambda: layers.LSTM(4, return_sequences=True)),
}


def forward_and_back(model, values, x):
    weights, state = values[: len(model.trainable_weights)], values[len(model.trainable_weights) :]
    seeds = model.non_trainable_variables[len(state) :]
    with tf.GradientTape() as tape:
        tape.watch([x, *weights])
        y, after = model.stateless_call(weights, [*state, *seeds], x, training=True)
        loss = tf.reduce_sum(tf.sin(y))
    return [y, *after[: len(state)], *tape.gradient(loss, [x, *weights])]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_outputs_state_and_gradients(case, batch):
    (shape, make), rng = CASES[case], np.random.default_rng(0)
    layer = make()
    model = keras.Sequential([keras.Input(shape), layer])
    x, *values = (
        tf.constant(rng.normal(0, 0.3, size), tf.float32)
        for size in [(batch, *shape), *(weight.shape for weight in model.weights)]
    )
    expected = forward_and_back(model, values, x)
    speed_up(model)
    avoid_single_convolutions(model)
    assert {"call", "convolution_op"} & vars(layer).keys()
    for ours, theirs in zip(forward_and_back(model, values, x), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * max(1, np.abs(theirs).max()))


@pytest.mark.parametrize(
    "options", [{"padding": "valid"}, {"strides": 2}, {"dilation_rate": 2}, {"kernel_size": 6}]
)
def test_other_convolutions_are_left_alone(options):
    layer = layers.Conv2D(16, **{"kernel_size": 5, "padding": "same"} | options)
    speed_up(keras.Sequential([keras.Input((9, 9, 16)), layer]))
    assert "convolution_op" not in vars(layer)


@pytest.mark.filterwarnings("ignore:.*does not support masking")  # Keras says so of its own LSTM.
def test_a_masked_lstm_still_skips_padding():
    embedding = layers.Embedding(5, 3, mask_zero=True)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), embedding, layers.LSTM(4)])
    speed_up(model)
    early, late = model(np.array([[1, 2, 0], [0, 1, 2]], np.int32))
    np.testing.assert_allclose(early, late, atol=1e-7)


def test_the_fused_update_of_a_large_variable():
    rng, features = np.random.default_rng(0), 2**17
    model = keras.Sequential([keras.Input((features,)), layers.Dense(2, use_bias=False)])
    schema = Schema(kind="vector", shape=(features,), classes=2, default_model="softmax")
    x = rng.normal(0, 0.003, (1, features)).astype(np.float32)
    start, correction = rng.normal(0, 0.1, (2, features, 2)).astype(np.float32)
    fixed = {"model": ModelSpec(id=ModelId(name="softmax"))}
    fixed |= {"seed": 0, "round": 1, "user": "", "validation": 0}
    rates = {"lr": 0.1, "mu": 0.7, "momentum": 0.5, "weight_decay": 0.2}
    task = TrainRequest(**fixed, **rates, steps=3, batch_size=1, deadline=None)
    samples = Samples(x, np.zeros(1, np.int32))
    engine = TensorFlowEngine(
        Learner(model, schema, ModelProperties(Head.LOGITS), CompiledMetrics()), EngineId()
    )
    (trained,), _ = training.train(engine, [start], samples, task, correction.ravel())
    w, velocity = start.astype(float), 0
    for _ in range(3):
        odds = np.exp(x @ w)
        gradient = x.T @ (odds / odds.sum() - [1, 0])
        velocity = 0.5 * velocity + gradient + 0.2 * w + 0.7 * (w - start) + correction
        w = w - 0.1 * velocity
    np.testing.assert_allclose(trained, w, atol=1e-6)


def test_a_strided_shortcut_of_few_channels_has_its_gradient():
    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [keras.Input((7, 6, 4)), layers.Conv2D(8, 1, 2, "same", use_bias=False)]
    )
    avoid_strided_pointwise(model)
    x, kernel = (rng.normal(size=size).astype(np.float32) for size in ((20, 7, 6, 4), (1, 1, 4, 8)))
    y, _, gradient = forward_and_back(model, [tf.constant(kernel)], tf.constant(x))
    expected = x[:, ::2, ::2] @ kernel[0, 0]
    assert "convolution_op" in vars(model.layers[0])
    np.testing.assert_allclose(y, expected, atol=1e-5)
    wanted = np.einsum("nhwi,nhwo->io", x[:, ::2, ::2], np.cos(expected))
    np.testing.assert_allclose(gradient[0, 0], wanted, atol=1e-3)
