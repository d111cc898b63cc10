"""The Keras engines' DP-SGD, against gradients of single samples."""

import numpy as np
import pytest

from fedpace.client.data import PoissonBatches, WeightedSamples, rows_of
from fedpace.client.engines.registry import keras_engine
from fedpace.common.data.dataset import Dataset
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import DpSgd, TrainRequest
from tests.support.helpers import ENGINE, load_keras

pytestmark = pytest.mark.also_on_jax

MODELS = """
import keras

def mixing(shape, classes):
    x = keras.Input((4,))
    hidden = keras.layers.Dense(5, "tanh")(x)
    return keras.Model(x, keras.layers.Dense(3)(hidden + keras.ops.mean(hidden, 0, keepdims=True)))
"""


@pytest.mark.parametrize(("name", "way"), [("mlp", "DenseNorms"), ("mixing", "OneByOne")])
def test_steps_clip_each_sample_whatever_the_batchs_size(toy_data, tmp_path, name, way):
    load_keras()
    (file := tmp_path / "models.py").write_text(MODELS)
    dataset = Dataset.open(toy_data)
    model = name if name == "mlp" else f"{file}:{name}"
    engine = keras_engine(model, dataset.schema, EngineId(name=ENGINE))
    x, y = dataset.read("é", "train")
    x[7] = np.inf
    samples = WeightedSamples(x, y, np.linspace(0.01, 2, len(y), dtype=np.float32))
    terms = {"dp_sgd": DpSgd(clip=1, noise_multiplier=0.01), "batch_size": 4, "lr": 0.1}
    task = TrainRequest.trial(StepSpec(), Padding()).model_copy(update=terms)
    # An empty batch, and one that takes several pieces.
    batches = [np.arange(3), np.arange(0), np.arange(20), np.array([7, 40])]

    expected, noise, norms = (
        engine.trainable.vector(start := engine.trial_weights()),
        CipherStream(bytes(16)),
        [],
    )
    for rows in batches:
        noise.fill_normal(total := np.empty_like(expected))
        total *= 0.01
        for row in rows[rows != 7]:
            gradient = engine.gradient(engine.trainable.split(expected), rows_of(samples, [row]))
            norms.append(np.linalg.norm(gradient))
            total += gradient / max(1, norms[-1])
        expected = expected - 0.1 * total / 4
    assert min(norms) < 1 < max(norms)

    def trained(*plans):
        trainer = engine.begin_private(start, samples, task, None, CipherStream(bytes(16)))
        for plan in plans:
            trainer.step(*plan)
        return engine.trainable.vector(trainer.weights())

    found = trained((np.concatenate(batches), np.array(list(map(len, batches)))))
    np.testing.assert_allclose(found, expected, atol=2e-6)
    assert type(engine._private[0]).__name__ == way
    # A deadline decides how the steps are split into calls.
    whole, split = (PoissonBatches(len(y), 4, CipherStream(bytes(16))) for _ in range(2))
    assert np.array_equal(trained(whole.take(40)), trained(*map(split.take, (1, 22, 17))))
