"""The choice of an engine, and dense models' steps under XLA."""

import pytest

from fedpace.client import training
from fedpace.client.engines.registry import keras_engine
from fedpace.client.training import train
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.errors import InputError
from fedpace.common.model import backends
from fedpace.common.model.weights import sha256
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest
from tests.support import toy, zoo


def engine_for(name, data):
    return keras_engine(name, Dataset.open(data).schema, EngineId(arithmetic=1))


@pytest.fixture(scope="module")
def engine(toy_data):
    return engine_for(toy.model("dropout"), toy_data)


def trained(engine, size=41, **changes):
    task = TrainRequest.trial(StepSpec(), Padding(rows=5))
    task = task.model_copy(update={"batch_size": 5, "steps": 150, "lr": 0.01} | changes)
    samples = Samples(*(part[:size] for part in toy.USERS["é"][0]))
    weights, result = train(engine, engine.trial_weights(), samples, task)
    return sha256(weights), result.steps, result.loss


@pytest.mark.parametrize(
    ("name", "on_xla"),
    [
        ("softmax", True),
        (zoo.name("adapted_and_nested_softmax"), True),
        (zoo.name("compute_loss"), False),
        (toy.model("normalising"), False),
        (toy.model("convolving"), False),
    ],
)
def test_the_layers_choose_the_engine(toy_data, name, on_xla):
    assert (type(engine_for(name, toy_data)).__name__ == "XlaEngine") == on_xla


def test_an_engine_has_this_releases_numerics_whatever_was_asked_for(engine):
    assert engine.id == EngineId(name="tensorflow", arithmetic=NUMERICS_VERSION)


def test_an_entry_in_the_registry_decides_what_is_checked_and_loaded(monkeypatch):
    loads = []
    entry = backends.EngineSpec("absent", "Absent", "absent[cuda]", loads.append, extra="more")
    monkeypatch.setattr(backends, "loaded_backend", lambda: None)
    monkeypatch.setitem(backends.ENGINES, "absent", entry)
    with pytest.raises(InputError, match=r"train.engine=absent .* 'fedpace\[more\]'"):
        backends.load_backend("absent")
    monkeypatch.setitem(backends.ENGINES, "absent", entry._replace(extra=None))
    backends.load_backend("absent", gpu=True)
    assert loads == [True]


def test_dropout_masks_follow_the_round(engine):
    # With one sample there is nothing to shuffle, so only the masks can differ.
    first, again, second = (trained(engine, 1, round=number, steps=12) for number in (1, 1, 2))
    assert first == again != second


def test_no_size_of_user_or_count_of_steps_compiles_again(engine):
    trained(engine)
    traces = engine.graphs.traces
    assert len({trained(engine, size, steps=3 * size)[0] for size in range(1, 41)}) == 40
    assert engine.graphs.traces == traces


def test_a_deadline_stops_between_any_two_steps(engine, monkeypatch):
    stopped = trained(engine, steps=10**9, deadline=0.05)
    assert 0 < stopped[1] < 10**9 and trained(engine, steps=stopped[1]) == stopped
    whole = trained(engine)
    monkeypatch.setattr(training, "CHUNK_STEPS", 7)
    assert trained(engine) == whole
