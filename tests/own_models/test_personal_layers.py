"""Personal layers of Keras models, against Keras's own `fit`, and predictions with them."""

import numpy as np
import pytest

import fedpace
from fedpace.common.errors import InputError
from fedpace.runtimes.nodes import open_dataset
from tests.support import toy
from tests.support.helpers import built, command, record, saved_weights, table

MODEL = """
import keras
from keras.layers import BatchNormalization, Dense
def build(shape, classes):
    body = keras.Sequential([Dense(4), BatchNormalization(momentum=0.5)], name="body")
    return keras.Sequential([keras.Input(shape), Dense(4, trainable=False), body, Dense(classes)])
"""
USERS = {user: toy.USERS[user] for user in ("b", "c", "empty")}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    (folder / "model.py").write_text(MODEL)
    keys = {"model__name": f"{folder / 'model.py'}:build", "train__batch_size": "full", "rounds": 2}
    return toy.settings(toy.write(folder / "data", USERS), seed=3, **keys)


@pytest.mark.parametrize(
    ("keys", "personal"),
    [
        ({"algorithm.name": "fedper"}, [8, 9]),
        ({"algorithm.name": "fedbn"}, [4, 5, 6, 7]),
        ({"algorithm.name": "fedper", "algorithm.personal_layers": "body"}, [2, 3, 4, 5, 6, 7]),
    ],
    ids=["last", "fedbn", "nested"],
)
def test_against_fit(train, settings, keys, personal):
    import keras

    run = train(settings | keys)
    model = built(settings["model.name"], open_dataset(settings["data.path"]).schema, seed=3)
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    model.compile(keras.optimizers.SGD(0.05), loss, run_eagerly=True)
    own = dict.fromkeys(USERS, model.get_weights())
    for _ in range(2):
        for user in "bc":
            model.set_weights(own[user])
            model.train_on_batch(*USERS[user][0])
            own[user] = model.get_weights()
        shared = [(b + c) / 2 for b, c in zip(own["b"], own["c"], strict=True)]
        own = {u: [w[i] if i in personal else shared[i] for i in range(10)] for u, w in own.items()}
    for ours, expected in zip(saved_weights(run), own["empty"], strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)

    rows = fedpace.load(run).predict(settings["data.path"])
    for user, weights in own.items():
        model.set_weights(weights)
        expected = np.asarray(keras.ops.softmax(model(USERS[user][1][0])))[:, 0]
        assert rows.where(user=user)["probability_0"] == pytest.approx(expected, abs=1e-5)
        assert set(rows.where(user=user)["model"]) == {"untrained" if user == "empty" else "own"}


def test_whose_model_predicts(train, toy_data, tmp_path):
    run = fedpace.load(
        train(toy.settings(toy_data, algorithm__name="local", eval__finetune_epochs=2))
    )
    for shared, column in ((False, "personal_accuracy"), (True, "test_accuracy")):
        rows = run.predict(toy_data, shared=shared)
        hits = np.mean([row["prediction"] == row["label"] for row in rows])
        assert hits == pytest.approx(run.rounds[column][-1])
    assert run.score == run.rounds["personal_accuracy"][-1] != run.rounds["test_accuracy"][-1]

    x = toy.USERS["c"][1][0]
    np.save(tmp_path / "x.npy", x)
    command("predict", run.path, tmp_path / "x.npy", "--user", "c", "-o", tmp_path / "c.csv")
    expected = run.predict(toy_data).where(user="c")["probability_1"]
    assert [float(row["probability_1"]) for row in table(tmp_path, "c")] == pytest.approx(expected)
    other = toy.write(tmp_path / "other", toy.make_users(1))
    for options, cause in (
        ({}, "name no user"),
        ({"user": "cc"}, "Did you mean c"),
        ({"user": "c", "data": other}, "needs the run's dataset"),
    ):
        with pytest.raises(InputError, match=cause):
            run.predict(x, **options)


BACKWARDS = """
import keras
class Net(keras.Model):
    def __init__(self, shape, classes):
        super().__init__()
        self.head = keras.layers.Dense(classes, name="head")
        self.body = keras.layers.Dense(3, name="body")
    def call(self, x):
        return self.head(self.body(x))
"""


def test_a_table_with_its_own_column_of_users_and_a_model_defined_backwards(
    train, tmp_path, capsys
):
    (tmp_path / "net.py").write_text(BACKWARDS)
    rows = "".join(f"{['007', 'b'][n % 2]},{n % 5 / 5},{n % 3}\n" for n in range(40))
    (tmp_path / "t.csv").write_text(f"site,size,label\n{rows}")
    data = fedpace.prepare(tmp_path / "t.csv", tmp_path / "data", user_column="site").path
    settings = toy.settings(data, model__name=f"{tmp_path}/net.py:Net")
    run = train(settings | {"algorithm.name": "fedper"})
    assert record(run)["personal_layers"] == ["head"]
    found = fedpace.load(run).predict(tmp_path / "t.csv")
    assert (found["user"][:2], set(found["model"])) == (["007", "b"], {"own"})

    tuned = fedpace.load(train(settings | {"eval.finetune_epochs": 1}))
    assert len(tuned.predict([{"size": 1}])) == 1
    assert "1 sample(s) name no user" in capsys.readouterr().err
