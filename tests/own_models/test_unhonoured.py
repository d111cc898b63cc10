"""What a run cannot follow in a model is refused or warned of by name."""

import pytest

from common.config.settings import to_config
from common.errors import InputError
from common.model.tensorflow_setup import load_tensorflow
from tests.support import toy, zoo
from tests.support.helpers import record


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("train_step", "`train_step` is never called. Put the loss into `compute_loss`"),
        ("with_adam", "set train.optimizer=adam train.lr=0.003. No key stands for its beta_1"),
        ("wrong_from_logits", "Set from_logits=True"),
    ],
)
def test_warnings(on_keras, toy_data, function, words):
    run = on_keras(toy.settings(toy_data, model__name=zoo.name(function), rounds=0))
    assert [words in note for note in record(run)["notes"]] == [True]
    if function == "with_adam":
        load_tensorflow()
        import keras

        assert not keras.saving.load_model(run / "model.keras").compiled


@pytest.mark.parametrize(
    ("function", "words"),
    [("two_inputs", "2 inputs.*slice it"), ("two_outputs", "2 outputs.*add_loss")],
)
def test_refusals(on_keras, toy_data, function, words):
    with pytest.raises(InputError, match=words):
        on_keras(toy.settings(toy_data, model__name=zoo.name(function)))


@pytest.mark.parametrize(
    "other",
    [{"algorithm.name": "scaffold"}, {"algorithm.name": "fednova"}, {"train.momentum": 0.5}],
)
def test_what_adam_does_not_go_with(other):
    with pytest.raises(InputError, match="adam"):
        to_config({"train.optimizer": "adam"} | other)
