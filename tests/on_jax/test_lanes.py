"""What only the JAX engine does. These run where FEDPACE_TEST_ENGINE is jax."""

import sys

import jax
import keras
import numpy as np
import pytest

from fedpace.client.engines import cache
from fedpace.client.engines.jax import kernels
from fedpace.client.engines.jax.engine import JaxEngine
from fedpace.client.engines.jax.memory import lane_bytes
from fedpace.common.errors import InputError
from tests.support import toy
from tests.support.helpers import DEVICE, command, record, saved_weights, table
from tests.support.processes import timeless


def settings(data, model="dropout", **changes):
    keys = {"algorithm__name": "fedprox", "train__epochs": 2, "stragglers__share": 0.5}
    return toy.settings(data, model__name=toy.model(model), **keys | changes)


def digest(run):
    return record(run)["model_sha256"]


def spy(monkeypatch, method):
    """Gives a list that fills with the arguments of each call."""
    calls, real = [], getattr(JaxEngine, method)
    monkeypatch.setattr(JaxEngine, method, lambda *given: calls.append(given) or real(*given))
    return calls


def test_users_share_calls_and_tensorflow_stays_away(train, toy_data, monkeypatch):
    calls = spy(monkeypatch, "train_together")
    run = train(settings(toy_data, rounds=1), threads=1)
    assert [len(group) for *_, group in calls] == [3, 2]
    assert len({lane.task.steps for lane in calls[0][-1]}) > 1
    assert record(run)["lanes"] == 3 and not sys.modules.get("tensorflow")


@pytest.mark.parametrize("model", ["dropout", "convolving"])
def test_neighbours_and_the_place_of_the_sum_change_no_byte(train, toy_data, monkeypatch, model):
    together = train(settings(toy_data, model))
    monkeypatch.setattr("fedpace.client.trips.wants_lanes", lambda _: False)
    calls = spy(monkeypatch, "train_together")
    alone = train(settings(toy_data, model))
    assert timeless(alone, "rounds") == timeless(together, "rounds") and not calls


def test_data_that_does_not_fit_the_device_gives_the_same_bytes(train, toy_data, monkeypatch):
    kept = train(settings(toy_data))
    assert all(
        isinstance(stock.arrays[0], jax.Array) for stock in cache.PROCESS_CACHE.stacked.values()
    )
    monkeypatch.setattr(cache.PROCESS_CACHE, "stacked", {})
    monkeypatch.setattr("fedpace.client.engines.jax.engine.free_bytes", lambda _: 100)
    assert digest(train(settings(toy_data))) == digest(kept)
    assert list(cache.PROCESS_CACHE.stacked.values()) == [None]


def test_lanes_follow_the_free_memory(train, toy_data, monkeypatch):
    calls = spy(monkeypatch, "prepare")
    train(settings(toy_data, rounds=0))
    engine = calls[0][0]
    lane = lane_bytes(engine.learner, 5)
    for free, lanes in [(0, 1), (2 * 4 * lane, 4), (2 * 9 * lane, 5), (2 * 99 * lane, 10)]:
        monkeypatch.setattr(
            "fedpace.client.engines.jax.engine.free_bytes", lambda _, free=free: free
        )
        assert engine.lanes_for(10, 5, fixed=False) == lanes


@pytest.mark.parametrize("model", ["dropout", "normalising"])
def test_resume_and_replay_are_exact(train, toy_data, model):
    whole, short = (train(settings(toy_data, model, rounds=n)) for n in (4, 2))
    command("resume", short, "rounds=4")
    assert digest(short) == digest(whole)
    assert digest(whole) in command("replay", whole).stdout
    batchnorm = model == "normalising"
    assert record(whole)["lanes"] == (1 if batchnorm else 3)
    assert any("one at a time" in note for note in record(whole)["notes"]) == batchnorm


def test_a_deadline_stops_a_user_in_mid_epoch_and_replays(train, toy_data):
    keys = {"stragglers__share": 0, "stragglers__deadline": 0.02, "train__epochs": 10**6}
    run = train(settings(toy_data, rounds=1, **keys))
    assert {row["status"] for row in table(run, "ledger")} == {"partial"}
    assert digest(run) in command("replay", run).stdout


def test_a_modelled_fleet_gives_each_lane_its_steps(train, toy_data, monkeypatch):
    calls, fleet = spy(monkeypatch, "train_together"), toy.laden("")["fleet.file"]
    keys = {"stragglers__share": 0, "stragglers__deadline": 1, "fleet__file": fleet}
    ledger = table(train(settings(toy_data, rounds=1, **keys)), "ledger")
    steps = [len(lane.plan[1]) for *_, group in calls for lane in group]
    kept = [row for row in ledger if row["status"] in ("complete", "partial")]
    assert sorted(steps) == sorted(int(row["steps_done"]) for row in kept)
    assert "partial" in {row["status"] for row in ledger}


def test_the_number_of_lanes_moves_only_low_bits(train, toy_data):
    one, three = (train(settings(toy_data, "convolving", train__lanes=n)) for n in (1, 3))
    for ours, theirs in zip(saved_weights(one), saved_weights(three), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_tensorflow_operation_is_refused_by_name(train, toy_data):
    with pytest.raises(InputError, match=r"unseeded.*imports TensorFlow.*keras\.ops"):
        train(settings(toy_data, "unseeded"))


@pytest.mark.skipif(DEVICE == "gpu", reason="needs a process without a GPU")
def test_a_missing_gpu_is_an_error(train, toy_data):
    with pytest.raises(InputError, match="JAX sees none"):
        train(settings(toy_data, train__device="gpu"))


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_the_gpus_kernels_compute_what_keras_does(padding):
    stack = [
        keras.layers.Conv2D(3, (2, 3), padding=padding),
        keras.layers.MaxPool2D(2, None, padding),
    ]
    model = keras.Sequential([keras.Input((8, 7, 2)), *stack])
    x = np.random.default_rng(0).normal(size=(2, 8, 7, 2)).astype(np.float32)

    def found():
        return jax.jit(jax.value_and_grad(lambda x: (model(x) ** 2).sum()))(x)

    expected = found()
    kernels.speed_up(model)
    for ours, theirs in zip(found(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
