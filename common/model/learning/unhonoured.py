"""Warnings about the parts of a user's model that a run does not follow, or follows to its harm."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from common.config.train import Train
from common.model.learning.traits import Traits, overrides

_STEPS = {
    "train_step": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "fit": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "test_step": "Compile the model with `metrics=`",
    "predict_step": "Put what it does into `call`",
}
# An optimiser's settings, by the keys that do the same.
_KEYS = {
    "learning_rate": "lr",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
    "global_clipnorm": "clip",
}


def unhonoured(model: Any, traits: Traits, train: Train) -> Iterator[str]:
    for method, remedy in _STEPS.items():
        if overrides(model, method):
            yield f"The model's own `{method}` is never called. {remedy}."
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        yield from _optimizer(getattr(optimizer, "inner_optimizer", optimizer), train)
    if traits.loss == "compiled":
        yield from _loss(model.loss, traits)
    if stuck := [a.path for a, b in lora_factors(model) if not (np.any(a) or np.any(b))]:
        yield (
            f"Both LoRA factors are zero in {', '.join(stuck[:3])}, as Keras leaves them after "
            "loading, so they cannot learn. Call enable_lora after loading, or use model.weights."
        )
    if any(variable.overwrite_with_gradient for variable in model.trainable_variables):
        yield "The scales of float8 layers are trained as plain weights. Use another dtype policy."


def lora_factors(model: Any) -> list[tuple[Any, Any]]:
    """A and B of each layer that has them. Keras makes B right after A."""
    found = [variable for variable in model.weights if variable.name.startswith("lora_")]
    return list(zip(found[::2], found[1::2], strict=False))


def _optimizer(optimizer: Any, train: Train) -> Iterator[str]:
    kind, given = type(optimizer).__name__, optimizer.get_config()
    ours = {"SGD": "sgd", "Adam": "adam", "AdamW": "adam"}.get(kind)
    numbers = {key: given.get(name) or 0 for name, key in _KEYS.items()}
    wanted = {key: value for key, value in numbers.items() if isinstance(value, int | float)}
    usual = getattr(keras.optimizers, kind)().get_config() if ours else given
    lacking = [
        name for name in usual if name not in (*_KEYS, "name") and given[name] != usual[name]
    ]
    lacking += ["schedule"] * ("lr" not in wanted)
    differing = [
        f"train.{key}={value:.6g}" if value else f"train.{key}="
        for key, value in wanted.items()
        if not math.isclose(value, getattr(train, key) or 0, rel_tol=1e-6)
    ]
    differing = [f"train.optimizer={ours}"] * (ours != train.optimizer) + differing
    if not (differing or lacking):
        return
    if not ours:
        remedy = "Compile with optimizer=None, and choose sgd or adam by train.optimizer."
    else:
        remedy = f"To train with it, set {' '.join(differing)}. " if differing else ""
        remedy += f"No key stands for its {', '.join(lacking)}." if lacking else ""
    yield (
        f"The model's compiled optimiser, {kind}, is not used: users train with "
        f"train.optimizer={train.optimizer} at train.lr={train.lr:g}. {remedy}"
    ).strip()


def _loss(loss: Any, traits: Traits) -> Iterator[str]:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", "")
    is_named = "crossentropy" in name and "keras" in getattr(loss, "__module__", "keras")
    takes_logits = getattr(loss, "from_logits", False if is_named else None)
    if takes_logits == traits.head.is_squashed:
        yield (
            f"The compiled loss takes {'logits' if takes_logits else 'probabilities'}, and the "
            f"model gives {traits.head.value}. Set from_logits={not takes_logits} in the loss."
        )
