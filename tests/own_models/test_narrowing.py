"""A sub-model computes what the full model does once the other channels have been silenced."""

import numpy as np
import pytest

from fedpace.common.errors import InputError
from fedpace.common.model.submodel import Slice
from fedpace.common.model.weights import Trainable
from tests.support.helpers import load_keras

load_keras()

import keras  # noqa: E402
from keras import layers, ops  # noqa: E402

from fedpace.common.model.narrowing.graph import ChannelGraph  # noqa: E402


def graph_of(model):
    graph = ChannelGraph("test", model, ())
    return graph, graph.structure(Trainable({}, 0))


def convolutions(x):
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x))
    branch = layers.SeparableConv2D(8, 3, padding="same", activation="relu")(x)
    x = layers.Add()([x, layers.DepthwiseConv2D(3, padding="same")(branch)])
    gate = layers.Dense(8, "sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = x * layers.Reshape((1, 1, 8))(gate)
    x = layers.Concatenate()([layers.Conv2DTranspose(4, 1)(x), x, layers.Conv2D(6, 1)(x)])
    return layers.Flatten()(layers.MaxPool2D()(layers.PReLU(shared_axes=[1, 2])(x)))


def recurrent(x):
    x = layers.Embedding(7, 6, mask_zero=True)(x)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    x, state = layers.GRU(6, return_sequences=True, return_state=True)(x)
    return layers.SimpleRNN(6)(layers.TimeDistributed(layers.Dense(4))(x), initial_state=state)


def nested_and_shared(x):
    block = keras.Sequential([layers.Dense(4, "relu"), layers.Dense(8)])
    inner = keras.Input((8,))
    residual = keras.Model(inner, inner + block(inner))
    relu, x = layers.ReLU(), layers.Dense(8)(x)
    x = relu(residual(residual(x)))
    return ops.concatenate([ops.tanh(x), relu(layers.Dense(6)(x))], axis=1)


def sequences(x):
    x = layers.Conv1D(8, 2)(x)
    merged = layers.Reshape((2, 16))(x)
    return layers.Concatenate()([x[:, -1], ops.mean(merged, axis=1)])


def functional(body, shape, dtype="float32"):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape, dtype=dtype)
    return keras.Model(inputs, layers.Dense(3)(body(inputs)))


@pytest.mark.parametrize(
    ("body", "shape", "axes"),
    [
        (convolutions, (4, 4, 2), [4, 6, 8]),
        (recurrent, (5,), [4, 4, 4, 6, 6]),
        (nested_and_shared, (3,), [4, 6, 8]),
        (sequences, (5, 2), [8]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_submodel_is_the_full_model_without_its_other_channels(body, shape, axes):
    rng, has_ids = np.random.default_rng(0), body is recurrent
    model = functional(body, shape, "int32" if has_ids else "float32")
    graph, structure = graph_of(model)
    assert sorted(axis.size for axis in structure.axes if axis.is_cut) == axes
    assert not structure.whole_layers
    kept = [np.sort(rng.choice(a.units, a.kept_units(0.5), replace=False)) for a in structure.axes]
    part, narrow = Slice(structure, kept), graph.narrowed(0.5)
    assert narrow.count_params() < model.count_params() * 0.55
    weights = [
        np.abs(values) if "variance" in variable.path else values
        for variable in model.weights
        for values in [rng.normal(0, 0.5, variable.shape).astype(np.float32)]
    ]
    # If the indices were wrong anywhere, the zeros would cut a path that the sub-model has.
    silenced = [np.zeros_like(array) for array in weights]
    part.put(silenced, part.extract(weights))
    model.set_weights(silenced)
    narrow.set_weights(part.extract(weights))
    x = rng.integers(7, size=(6, *shape)) if has_ids else rng.normal(size=(6, *shape))
    found = ops.convert_to_numpy(narrow(x))
    assert np.ptp(found, axis=0).min() > 1e-3
    np.testing.assert_allclose(found, ops.convert_to_numpy(model(x)), atol=1e-4)


@pytest.mark.parametrize(
    ("groups", "channels", "narrow_groups"),
    [(2, [0, 1, 2, 3, 8, 9, 10, 11], 2), (8, [0, 1, 2, 3, 4, 5, 6, 7], 4)],
)
def test_the_groups_of_a_normalisation_survive(groups, channels, narrow_groups):
    def body(x):
        return layers.GroupNormalization(groups, name="norm")(layers.Dense(16)(x))

    graph, structure = graph_of(model := functional(body, (3,)))
    weights = model.get_weights()
    weights[1] = np.arange(16.0)
    assert structure.leading(0.5).extract(weights)[1].tolist() == channels
    assert graph.narrowed(0.5).get_layer("norm").groups == narrow_groups


def test_attention_is_cut_within_each_head():
    def body(x):
        x = layers.Dense(8)(x)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(3, 4)(x, x))
        return layers.GlobalMaxPool1D()(x)

    graph, structure = graph_of(functional(body, (5, 2)))
    shapes = [tuple(variable.shape) for variable in graph.narrowed(0.5).weights]
    assert shapes == structure.shapes(0.5)
    assert shapes[2:10] == [(4, 3, 2), (3, 2)] * 3 + [(3, 2, 4), (4,)]


@pytest.mark.parametrize(
    "between",
    [
        lambda x: layers.Lambda(lambda t: t[:, ::-1])(x),
        lambda x: x * np.arange(8.0),
        lambda x: x[:, 2:],
        lambda x: layers.Flatten()(layers.Reshape((4, 2))(x)),
    ],
)
def test_what_cannot_be_cut_keeps_its_inputs_whole(between):
    graph, structure = graph_of(
        functional(lambda x: layers.Dense(6)(between(layers.Dense(8)(x))), (3,))
    )
    narrow = graph.narrowed(0.5)
    assert [tuple(v.shape) for v in narrow.weights[1::2]] == [(8,), (3,), (3,)]
    assert len(structure.whole_layers) == 1 and narrow(np.ones((2, 3))).shape == (2, 3)


def test_the_cost_follows_the_multiplications():
    def body(x):
        return layers.Flatten()(layers.Conv2D(8, 3, use_bias=False)(x))

    full, half = (4 * 4 * 9 * 2 * n + 4 * 4 * n * 3 + 3 for n in (8, 4))
    assert graph_of(functional(body, (6, 6, 2)))[1].cost(0.5) == pytest.approx(
        0.1 + 0.9 * half / full
    )


def test_a_sum_of_unlike_parts_stays_whole_and_is_named():
    def body(x):
        joined = layers.Concatenate()([layers.Dense(4)(x), layers.Dense(4)(x)])
        return layers.Add(name="sum")([joined, layers.Dense(8)(x)])

    structure = graph_of(functional(body, (3,)))[1]
    assert structure.whole_layers == ("sum",) and structure.size(0.5) == structure.size(1)


def test_a_subclass_is_cut_only_if_it_has_a_graph():
    plain = functional(lambda x: layers.Dense(6)(x), (3,))

    class Named(keras.Model):
        def __init__(self):
            super().__init__(inputs=plain.input, outputs=plain.output)

    assert graph_of(Named())[0].narrowed(0.666667).weights[1].shape == (4,)
    with pytest.raises(InputError, match=r"is a Net with .* functional API"):
        graph_of(type("Net", (keras.Model,), {})())
