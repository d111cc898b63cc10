"""Named inputs, several labels and masks train as Keras's `fit` does."""

import subprocess
import sys

import numpy as np
import pytest

import fedpace
from fedpace.client.engines.features import FeatureCache, PrefixFeatures
from fedpace.client.engines.registry import keras_engine
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema_file import read_schema
from fedpace.common.errors import InputError
from fedpace.common.model.text import HashedWords
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import EngineId
from tests.support import zoo
from tests.support.helpers import ENGINE, ROOT, built, saved_weights, table
from tests.support.labelled import WARDS, outcomes, reviews, squares, wards

FILE = ROOT / "tests/fixtures/named_models.py"
SICK = {"label_column": ["fever", "cough"], "skip_columns": "stay,cost"}


@pytest.fixture
def as_fit(train, tmp_path, caplog):
    """Check that one user's three steps give the weights of `fit` on what `arguments` makes."""

    def check(function, source, arguments, loss=None, **options):
        data = Dataset.open(fedpace.prepare(source, tmp_path / "data", **options).path)
        name, (user,) = f"{FILE}:{function}", data.users
        keys = {"rounds": 1, "train.epochs": 3, "train.batch_size": "full", "train.engine": ENGINE}
        run = train(keys | {"data.path": data.name, "model.name": name})
        model = Plugin.named(name).load("model")(data.schema.input_shape, data.schema.classes)
        if loss:
            model.compile(model.optimizer, loss)
        x, y = data.read(user, "train")
        x, y, *weights = arguments(x, data.schema.model_targets(y), data)
        zoo.take_steps(model, 3, x, y, *weights)
        for ours, expected in zip(saved_weights(run), model.get_weights(), strict=True):
            np.testing.assert_allclose(ours, expected, atol=2e-6)
        assert "AutoGraph could not" not in caplog.text
        return run, model

    return check


def test_user_and_item_ids(as_fit):
    rows = np.arange(40)
    source = {
        "user": [7] * 40,
        "item_id": rows % 11,
        "price": rows * 0.37 % 1,
        "label": rows % 3 == 0,
    }
    as_fit(
        "ratings",
        source,
        lambda x, y, _: ([x[:, 2:], x[:, 1:2], x[:, :1]], y),
        embedding_columns="user,item_id",
    )


@pytest.mark.also_on_jax
def test_text_with_a_number(as_fit):
    def arguments(x, y, data):
        words = HashedWords().ids(data.texts("u0", "train")["text"])
        return {"text": np.array(words), "price": x[:, 2:]}, y

    source = reviews(30, users=1) | {"price": np.arange(30) * 0.37 % 1}
    run, model = as_fit("text_and_price", source, arguments, text_column="text")
    scaling = read_schema(run).scaling
    given = {"text": np.array(HashedWords().ids(["a good lamp"])), "price": np.zeros((1, 1))}
    (row,) = fedpace.load(run).predict({"price": scaling.mean[2], "text": "A good lamp"})
    assert row["probability_good"] == pytest.approx(float(model(given)[0, 1]), abs=1e-5)


def test_outputs_find_their_labels_by_name(as_fit):
    options = {
        "label_column": ["stay", "cost"],
        "task": "regression",
        "skip_columns": "fever,cough",
    }
    source = outcomes(40, users=1, missing=0)
    as_fit(
        "two_outputs", source, lambda x, y, _: (x, {"stay": y[:, :1], "cost": y[:, 1:]}), **options
    )


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        pytest.param(
            "ward_and_stay",
            lambda y: {"ward": y[:, :3], "stay": y[:, 3:4], "fever": y[:, 5:]},
            marks=pytest.mark.also_on_jax,
        ),
        ("listed_outputs", lambda y: [y[:, :3].argmax(axis=1), y[:, 3:4], y[:, 4:]]),
    ],
)
def test_classes_beside_a_number(as_fit, function, labels):
    source = wards(40, users=1, missing=0)
    run, model = as_fit(function, source, lambda x, y, _: (x, labels(y)), **WARDS)
    schema, (row,) = read_schema(run), fedpace.load(run).predict({"a": 0.3, "b": 1})
    outputs = model(schema.scaling.apply(np.float32([[0.3, 1]])))
    ward, stay = (outputs[key] for key in (("ward", "stay") if "ward" in function else (0, 1)))
    assert row["prediction_ward"] == schema.targets[0].categories[np.argmax(ward)]
    mean, std = schema.target_scaling.mean[3], schema.target_scaling.std[3]
    assert row["prediction_stay"] == pytest.approx(float(stay[0, 0]) * std + mean, abs=1e-4)


def test_a_missing_class_is_left_out_of_the_loss(as_fit):
    from keras import ops

    def masked(y, outputs):
        has_ward = ops.sum(y[:, :3], 1)
        ward, fever = (
            ops.categorical_crossentropy(y[:, s], outputs[:, s], from_logits=True)
            for s in (slice(3), slice(4, 6))
        )
        return (has_ward * ward + fever + (y[:, 3] - outputs[:, 3]) ** 2) / (2 + has_ward)

    as_fit("logits", wards(40, users=1), lambda x, y, _: (x, np.nan_to_num(y)), masked, **WARDS)


@pytest.mark.parametrize(
    "function", ["sigmoids", pytest.param("logits", marks=pytest.mark.also_on_jax)]
)
def test_a_missing_label_is_left_out_of_the_loss(as_fit, function):
    from keras import ops

    def masked(y, outputs):
        known = ops.cast(y >= 0, "float32")
        losses = known * ops.binary_crossentropy(y * known, outputs, function == "logits")
        # A compiled loss divides by all labels, and the default one by those that are known.
        return ops.sum(losses, 1) / (ops.sum(known, 1) if function == "logits" else 2)

    as_fit(function, outcomes(40, users=1), lambda x, y, _: (x, y), masked, **SICK)


def test_a_class_for_each_pixel_with_sample_weights(as_fit):
    images, masks = squares()
    masks = np.where(np.arange(11) == 0, -1, masks.astype(int))
    source = {"x": images, "y": masks, "user": np.zeros(24), "sample_weight": np.arange(24) % 3 / 2}

    def arguments(x, y, data):
        weights = data.annotation("weight", np.arange(1))[:, None, None] * (y >= 0)
        return x, y.clip(0), weights

    as_fit("pixels", source, arguments)


@pytest.mark.also_on_jax
@pytest.mark.parametrize("function", ["frozen_base", "fine_tuned"])
def test_a_frozen_prefix_runs_once_for_each_sample(as_fit, train, monkeypatch, function):
    rows, computed = [], PrefixFeatures._computed
    monkeypatch.setattr(
        PrefixFeatures, "_computed", lambda self, x: rows.append(len(x)) or computed(self, x)
    )
    run, _ = as_fit(function, outcomes(40, users=1, missing=0), lambda x, y, _: (x, y), **SICK)
    assert sorted(rows) == [4, 36]
    again = train({k: v for k, v in fedpace.load(run).config.items() if v is not None})
    assert len(rows) == 2
    assert all(map(np.array_equal, saved_weights(run), saved_weights(again)))


@pytest.mark.parametrize("function", ["random_base", "batch_dependent_base"])
def test_a_prefix_that_varies_is_not_cached(tmp_path, function):
    schema = Dataset.open(fedpace.prepare(outcomes(), tmp_path / "data", **SICK).path).schema
    assert keras_engine(f"{FILE}:{function}", schema, EngineId(name=ENGINE)).encoder is None


def test_the_cache_is_bounded_and_survives_damage(tmp_path):
    cache, array = FeatureCache(tmp_path, limit=2**20), np.arange(2**14, dtype=np.float32)
    for key in range(100):
        cache.get(str(key), lambda: array)
    assert cache._store.volume() < 2**21
    assert np.array_equal(cache.get("99", lambda: 0 * array), array)
    cache._store.set("99", cache._store.get("99")[:-4] + bytes(4))
    assert np.array_equal(cache.get("99", lambda: array + 1), array + 1)


FILLING_THE_CACHE = """
import itertools, pathlib, sys
import numpy as np
from fedpace.client.engines.features import FeatureCache

cache = FeatureCache(pathlib.Path(sys.argv[1]), limit=2**22)
for key in itertools.cycle(range(200)):
    cache.get(str(key), lambda: np.full(2**14, key, np.float32))
    print(flush=True)
"""


def test_the_cache_survives_kill_9(tmp_path):
    for writes in (3, 90, 250):
        words = sys.executable, "-c", FILLING_THE_CACHE, tmp_path
        with subprocess.Popen(words, stdout=subprocess.PIPE) as writer:
            assert len(writer.stdout.read(writes)) == writes
            writer.kill()
        cache, missing = FeatureCache(tmp_path, limit=2**30), np.full(2**14, -1, np.float32)
        stored = {key: cache.get(key, lambda m=missing: m) for key in cache._store}
        assert stored and all((array == int(key)).all() for key, array in stored.items())
        assert not cache._store.check()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("softmax", "ends in a softmax"),
        ("ratings", r"inputs \['rest', 'item_id', 'user'\] name no column"),
        ("two_outputs", r"one output of one unit for each of \['fever', 'cough'\]"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, function, message):
    schema = Dataset.open(fedpace.prepare(outcomes(), tmp_path / "data", **SICK).path).schema
    with pytest.raises(InputError, match=message):
        built(f"{FILE}:{function}", schema)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("softmax", "one softmax over all its labels"),
        ("wrong_order", "cross-entropy for a number"),
        ("sigmoid_on_a_number", "from 0 to 1 for the number 'stay'"),
    ],
)
def test_an_output_that_cannot_be_its_label_is_refused(train, tmp_path, function, message):
    data = fedpace.prepare(wards(), tmp_path / "data", **WARDS).path
    with pytest.raises(InputError, match=message):
        train({"data.path": str(data), "model.name": f"{FILE}:{function}"})


def test_a_labels_name_within_an_outputs_name_decides(as_fit):
    def arguments(x, y, _):
        return x, [y[:, :3].argmax(axis=1), y[:, 5:], y[:, 3:4]]

    run, _ = as_fit("named_in_another_order", wards(40, users=1, missing=0), arguments, **WARDS)
    assert {"test_has_fever_accuracy", "test_Stay_mae"} < table(run, "rounds")[0].keys()
