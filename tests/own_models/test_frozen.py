"""Frozen weights are sent only once, and a run may start from saved ones."""

import shutil

import numpy as np
import pytest

from fedpace.common.errors import InputError
from fedpace.common.model.weights import sha256
from fedpace.common.protocol.handshake import SetupRequest
from tests.support import toy, zoo
from tests.support.helpers import command, record, saved_weights, table

FLEET = {"fleet.file": toy.laden("")["fleet.file"], "stragglers.deadline": 1}
# A node's trial step has compiled this batch size already.
COMPILED_SIZE = {"train.batch_size": 20}


def test_only_the_head_travels_and_is_charged_for(on_keras, toy_data):
    sent = []

    def listen(transport, node, question, answer):
        sent.append((type(question.content), question.frozen, question.weights + answer.arrays))

    # Not seed 0, of which the node's own build would have the right frozen weights anyway.
    settings = toy.settings(toy_data, model__name=zoo.name("frozen"), seed=3) | FLEET
    run, start = on_keras(settings, listen), on_keras(settings | {"rounds": 0})
    assert [kind for kind, frozen, _ in sent if frozen] == [SetupRequest]
    live = [(4, 6), (6,), (5, 3), (3,)]
    # Joining carries lists of users, which are whole numbers.
    joining = [
        a for kind, _, arrays in sent if kind.__module__ == SetupRequest.__module__ for a in arrays
    ]
    in_rounds = [
        a for kind, _, arrays in sent if kind.__module__ != SetupRequest.__module__ for a in arrays
    ]
    assert not any(array.dtype.kind == "f" and array.shape not in live for array in joining)
    assert {array.shape for array in in_rounds} == set(live)
    with np.load(run / "checkpoint.npz") as kept:
        assert [kept[name].shape for name in kept if name.startswith("arr_")] == live
    size, rounds = 4 * sum(map(np.prod, live)), table(run, "rounds")
    assert all(0 < int(row["bytes_down"]) in range(0, 6 * size, size) for row in rounds)

    before, after = saved_weights(start), saved_weights(run)
    changed = [not np.array_equal(a, b) for a, b in zip(before, after, strict=True)]
    assert changed == [True] * 2 + [False] * 6 + [True] * 2
    assert sha256(after) == record(run)["model_sha256"] == rounds[-1]["model_sha256"]
    # The node scored with the run's frozen weights, and not with its own.
    x, y = map(np.concatenate, zip(*(test for _, test in toy.USERS.values()), strict=True))
    logits = zoo.trained("frozen", toy_data, run)(x).numpy().astype(float)
    loss = (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]).mean()
    assert float(rounds[-1]["test_loss"]) == pytest.approx(loss, rel=1e-5)


def test_lora_learns_from_a_saved_model_and_through_resume(train, toy_data, tmp_path):
    base = train(toy.settings(toy_data, model__name=zoo.name("plain")) | COMPILED_SIZE)
    file = shutil.copy(base / "model.keras", tmp_path / "base.keras")
    settings = toy.settings(toy_data, model__name=zoo.name("lora"), model__weights=str(file))
    start, short, whole = (train(settings | COMPILED_SIZE | {"rounds": n}) for n in (0, 2, 4))
    x = toy.USERS["b"][0][0]
    np.testing.assert_array_equal(
        zoo.trained("lora", toy_data, start)(x), zoo.trained("plain", toy_data, base)(x)
    )
    command("resume", short, "rounds=4")
    assert record(short)["model_sha256"] == record(whole)["model_sha256"]
    with np.load(whole / "checkpoint.npz") as kept:
        update = kept["arr_1"] @ kept["arr_2"]
    assert np.abs(update).max() > 1e-3
    merged = zoo.trained("plain", toy_data, whole).get_weights()[0]
    np.testing.assert_allclose(merged, saved_weights(base)[0] + update, atol=1e-6)

    shutil.copy(whole / "model.keras", file)
    assert "initial weights are not" in command("resume", short, "rounds=5", code=2).stderr
    assert record(short)["status"] == "complete"


def test_a_run_starts_from_an_earlier_one(on_keras, toy_data, tmp_path):
    first = on_keras(toy.settings(toy_data))
    settings = toy.settings(toy_data, rounds=0, seed=1, model__weights=str(first))
    assert record(on_keras(settings))["model_sha256"] == record(first)["model_sha256"]
    (tmp_path / "cut.keras").write_bytes((first / "model.keras").read_bytes()[:500])
    for changes, words in [
        ({"model.name": zoo.name("plain")}, "does not fit the model"),
        ({"model.weights": str(tmp_path / "cut.keras")}, "cut.keras"),
        ({"model.weights": str(tmp_path)}, "not the folder of a finished run"),
        ({"model.weights": str(first / "rounds.csv")}, "takes a .keras file"),
    ]:
        with pytest.raises(InputError, match=words):
            on_keras(settings | changes)


def test_saved_statistics_of_a_normalization_layer_are_used(on_keras, toy_data, tmp_path):
    """Keras's layer computes with copies of its weights, which loading must refresh."""
    function = "adapted_and_nested_softmax"
    model = zoo.fresh(function, toy_data)
    layer = model.layers[0]
    layer.adapt(toy.USERS["b"][0][0] * 3)
    model.save_weights(file := tmp_path / "start.weights.h5")
    keys = {"model__name": zoo.name(function), "model__weights": str(file), "train__lr": 1e-9}
    run = on_keras(toy.settings(toy_data, rounds=1, **keys) | COMPILED_SIZE)
    x, y = map(np.concatenate, zip(*(test for _, test in toy.USERS.values()), strict=True))
    loss = -np.log(model(x).numpy().astype(float)[np.arange(len(y)), y]).mean()
    assert float(table(run, "rounds")[0]["test_loss"]) == pytest.approx(loss, rel=1e-5)
