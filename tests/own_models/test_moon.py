"""The manual's MOON against NumPy, here and on a real node."""

import numpy as np
import pytest

from fedpace.common.errors import InputError
from tests.support import toy
from tests.support.helpers import ROOT, command, examples, record, saved_weights, table
from tests.support.reference import LR, SIZES

MODEL = f"{ROOT / 'tests/fixtures/wide_models.py'}:hidden"


@pytest.fixture(scope="module")
def moon(tmp_path_factory):
    (file := tmp_path_factory.mktemp("moon") / "moon.py").write_text(
        examples("how-to/objectives.md", "python")[2]
    )
    return {"model__name": MODEL, "train__objective": f"{file}:Moon", "train__batch_size": "full"}


def unpacked(vector):
    a, b, c, d, e, f = np.split(vector, np.cumsum([16, 4, 32, 8, 24]))
    return a.reshape(4, 4), b, c.reshape(4, 8), d, e.reshape(8, 3), f


def features(vector, x):
    w = unpacked(vector)
    return np.tanh(np.tanh(x @ w[0] + w[1]) @ w[2] + w[3])


def loss(vector, others, x, y):
    z, w = features(vector, x), unpacked(vector)
    logits = z @ w[4] + w[5]
    usual = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]
    near, far = (
        np.exp((z * o).sum(1) / np.linalg.norm(z, axis=1) / np.linalg.norm(o, axis=1) / 0.5)
        for o in others
    )
    return np.mean(usual - np.log(near / (near + far)))


def flat(run):
    return np.concatenate([array.ravel() for array in saved_weights(run)]).astype(float)


def test_moon_on_a_real_node_with_a_planner_and_a_faulty_user(
    train, moon, processes, toy_data, tmp_path
):
    (file := tmp_path / "pacer.py").write_text(examples("how-to/planners.md", "python")[0])
    keys = moon | {"train__steps": 2, "train__planner": f"{file}:Pacer", "stragglers__deadline": 60}
    keys |= {"faults__share": 0.2, "faults__kind": "scaled_update", "faults__factor": 2}
    flags = "--on", "cluster", "--nodes", 1, "-o", (run := tmp_path / "run")
    cluster = processes.fedpace("run", *toy.words(toy_data, **keys), *flags)
    w, previous = flat(train(toy.settings(toy_data, **moon, rounds=0))), {}
    cluster.finish()
    (bad,) = {row["user"].removeprefix("'") for row in table(run, "ledger") if row["note"]}
    for _ in range(3):
        for user in SIZES:
            (x, y), local = toy.USERS[user][0], w
            others = features(w, x), features(previous.get(user, w), x)
            for _ in range(2):
                slopes = [
                    loss(local + h, others, x, y) - loss(local - h, others, x, y)
                    for h in 1e-6 * np.eye(87)
                ]
                local = local - LR * np.array(slopes) / 2e-6
            previous[user] = local
        deltas = [(previous[user] - w) * (1 + (user == bad)) for user in SIZES]
        w = w + np.average(deltas, axis=0, weights=list(SIZES.values()))
    np.testing.assert_allclose(flat(run), w, atol=1e-5)
    assert len({row["deadline"] for row in table(run, "ledger")}) == 3
    assert list((run / "nodes").rglob("*.npz")) and not list(run.glob("user-states/previous*"))
    assert record(run)["model_sha256"] in command("replay", run).stdout


def test_a_layer_that_the_model_lacks_is_named(train, moon, toy_data):
    with pytest.raises(InputError, match=r"line \d+: .* no single layer 'dense_9'"):
        train(toy.settings(toy_data, **moon, train__options__layer="dense_9"))
