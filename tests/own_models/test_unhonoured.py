"""A feature of a model that a run cannot support is refused by name before round 1."""

import pytest

from fedpace.common.config.settings import from_words, to_config
from fedpace.common.errors import InputError
from fedpace.server import assembly
from tests.support import toy, zoo


@pytest.mark.parametrize(
    ("function", "keys", "words"),
    [
        ("two_inputs", {}, "name no column.*x_NAME"),
        ("two_outputs", {}, "the outputs .*dense_1.*add_loss"),
        ("train_step", {}, "`train_step` would never be called. Put the loss into `compute_loss`"),
        ("wrong_from_logits", {}, "Set from_logits=True"),
        ("preprocessing", {}, "preprocessor"),
        ("with_schedule", {"train__lr": None}, "a schedule for its rate"),
        ("with_copies", {"train__lr": None}, "start from the weights"),
        ("with_average", {"train__lr": None}, "a moving average"),
        (
            "with_adam",
            {"train__lr": None, "algorithm__name": "scaffold"},
            "under train.optimizer = compiled",
        ),
        ("plain", {"train__optimizer": "compiled"}, "the model has none"),
        ("batchnorm", {"train__batch_size": 2}, "BatchNorm.*Set 4 or more"),
    ],
)
def test_refusals(on_keras, toy_data, function, keys, words):
    with pytest.raises(InputError, match=words):
        on_keras(toy.settings(toy_data, model__name=zoo.name(function), **keys))


@pytest.mark.parametrize("key", ["train.epochs=3", "train.batch_size=8", "train.steps=2"])
def test_fedsgd_overrides_no_key(key):
    with pytest.raises(InputError, match=f"fedsgd .* {key.split('=')[0]}"):
        to_config(from_words(["algorithm.name=fedsgd", key]))


@pytest.mark.parametrize(
    "other",
    [{"algorithm.name": "scaffold"}, {"algorithm.name": "fednova"}, {"train.momentum": 0.5}],
)
def test_what_adam_does_not_go_with(other):
    with pytest.raises(InputError, match="adam"):
        assembly.load(to_config({"train.optimizer": "adam"} | other))
