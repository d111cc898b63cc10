import gc
from functools import cache

import numpy as np
import psutil
import pytest

from fedpace.client import training
from fedpace.client.data import BatchOrder
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.identity import ModelId
from fedpace.common.model.weights import sha256
from fedpace.common.protocol.messages import ModelSpec, Request
from fedpace.common.protocol.training import TrainRequest
from fedpace.runtimes.nodes import make_node
from fedpace.server.storage.run_folder import RunFolder
from tests.support import toy
from tests.support.helpers import built, record

FEMNIST = Schema(kind="image", shape=(28, 28), classes=62, default_model="cnn")
STATEFUL = toy.model("stateful")


@pytest.fixture
def node(toy_data):
    return make_node("test", str(toy_data), STATEFUL)


@cache
def initial_weights(name, schema):
    return built(name, schema).get_weights()


def trained(node, **changes):
    fields = {
        "model": ModelSpec(id=ModelId.of(node.policy.model)),
        "seed": 0,
        "round": 1,
        "user": "é",
        "validation": 0,
    }
    fields |= {"steps": 12, "batch_size": 5, "lr": 0.05, "mu": 0.1, "deadline": None}
    weights = initial_weights(node.policy.model, node.dataset.schema)
    answer = node.handle(Request(TrainRequest(**fields | changes), weights))
    return sha256(answer.arrays), answer.content.steps, answer.content.loss


@pytest.mark.parametrize(
    ("name", "count"),
    [("softmax", 48_670), ("cnn", 1_690_046), ("leaf-cnn", 6_603_710), ("dropout-cnn", 1_206_590)],
)
def test_published_weight_counts(name, count):
    assert built(name, FEMNIST, 0).count_params() == count


@pytest.mark.parametrize("chunk", [1, 5])
def test_chunks_and_earlier_users_change_nothing(node, monkeypatch, chunk):
    whole = trained(node)
    assert trained(node, user="b") != whole
    monkeypatch.setattr(training, "CHUNK_STEPS", chunk)
    assert trained(node) == whole


def test_a_deadline_gives_what_its_step_count_gives(node):
    stopped = trained(node, steps=10**9, deadline=0.2)
    assert 0 < stopped[1] < 10**9
    assert trained(node, steps=stopped[1]) == stopped


class Clock:
    """Stands in for `time`, with steps that take a set time."""

    def __init__(self, step_seconds):
        self.now, self.step_seconds = 0.0, step_seconds

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def advance(self, steps):
        self.now += steps * self.step_seconds


@pytest.mark.parametrize(
    ("step_seconds", "deadline", "rate", "steps", "seconds"),
    [
        (0.001, None, None, 100, 0.1),
        (0.001, None, 20, 100, 5),
        (0.001, 2, 20, 40, 2),
        (0.001, 0.29, 100, 29, 0.29),
        (0.001, 9, 20, 100, 5),
        (0.001, 0.5, 1, 0, 0.5),
        (0.003, 0.1, None, 34, 0.102),
        (0.3, 1, 20, 4, 1.2),
    ],
)
def test_pace(monkeypatch, step_seconds, deadline, rate, steps, seconds):
    clock = Clock(step_seconds)
    monkeypatch.setattr(training, "time", clock)
    assert training.run_paced(clock.advance, 100, deadline, rate) == (steps, pytest.approx(seconds))


def test_each_epoch_sees_each_sample_once():
    order = BatchOrder(7, 3, np.random.default_rng(0))
    indices, sizes = map(np.concatenate, zip(*(order.take(n) for n in (2, 5, 2)), strict=True))
    assert sizes.tolist() == [3, 3, 1] * 3
    assert np.sort(indices.reshape(3, 7)).tolist() == [list(range(7))] * 3
    assert len({tuple(epoch) for epoch in indices.reshape(3, 7)}) == 3


def test_memory_and_traces_stay_flat_over_300_rounds(train, node, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    users = {
        f"u{n}": [(rng.random((n, 4), np.float32), rng.integers(3, size=n))] * 2
        for n in range(4, 43)
    }
    memory, traces, commit = {}, {}, RunFolder.commit

    def measuring(self, ledger, row, state):
        commit(self, ledger, row, state)
        if row.round in (1, 50, 300):
            gc.collect()
            memory[row.round] = psutil.Process().memory_info().rss
            traces[row.round] = node.warm_engine(
                ModelSpec(id=ModelId.of(STATEFUL))
            ).engine.graphs.traces

    monkeypatch.setattr(RunFolder, "commit", measuring)
    data = toy.write(tmp_path, users)
    keys = {"algorithm__name": "fedprox", "stragglers__share": 0.5, "train__batch_size": 20}
    train(toy.settings(data, rounds=300, model__name=STATEFUL, train__steps=2, **keys), threads=1)
    assert memory[300] - memory[50] < 10 * 2**20
    assert traces[300] == traces[1]


def test_unseeded_randomness_is_noted(train, toy_data):
    run = train(toy.settings(toy_data, rounds=1, model__name=toy.model("unseeded")))
    assert "cannot be repeated" in record(run)["notes"][0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cnn", "does not fit this data"),
        (toy.model("wrong_classes"), "one logit for each of its 3 classes"),
        (toy.model("wrong_input"), "fails on vector samples of 4"),
        (toy.model("no_model"), "must return a Keras model"),
        (toy.model("absent"), "has no function absent"),
        ("/no/such.py:build", "Cannot read the model file"),
    ],
)
def test_models_that_do_not_fit(train, toy_data, name, cause):
    with pytest.raises(InputError, match=cause):
        train(toy.settings(toy_data, model__name=name))
