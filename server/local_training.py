"""What the model and the data settle about users' training: the optimiser and the class weights."""

import math
from typing import Any

import numpy as np

from fedpace.common.config import Config, conflicts
from fedpace.common.config.train import SGD_LR
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, suggest
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM

PLAIN_SGD = {"optimizer": "sgd", "lr": SGD_LR, "momentum": 0.0}


def optimizer_keys(model: GlobalModel) -> dict[str, Any]:
    """The keys of [train] that stand for the model's compiled optimiser."""
    if not (own := model.optimizer):
        return PLAIN_SGD
    if own.sgd_momentum is None:
        return {"optimizer": "compiled", "lr": own.lr, "momentum": 0.0}
    return {"optimizer": "sgd", "lr": own.lr, "momentum": own.sgd_momentum}


def with_optimizer(config: Config, keys: dict[str, Any]) -> Config:
    """If the config leaves the choice to the model."""
    return config if config.train.lr else config.with_values(train=keys)


def settled(config: Config, model: GlobalModel) -> Config:
    """With the optimiser and the rate that users will train with, which must suit the model."""
    own, batch_size = model.optimizer, config.train.batch_size
    if config.train.optimizer == "compiled" and own and own.obstacles:
        raise InputError(
            f"The model's compiled {own.name} has {own.obstacles[0]}, which a run cannot follow: "
            "each user's training starts afresh, at one rate. Compile it without, or set "
            "train.optimizer and train.lr. train.lr_schedule changes the rate between rounds."
        )
    if not (config.train.lr or not own or own.lr):
        raise InputError(f"The model's compiled {own.name} has a rate of 0. Set train.lr.")
    config = with_optimizer(config, optimizer_keys(model))
    if config.train.optimizer == "compiled" and not own:
        raise InputError("train.optimizer is compiled, and the model has none. Set sgd or adam.")
    if model.needs_large_batches and batch_size != "full" and batch_size < FEWEST_FOR_BATCHNORM:
        raise InputError(
            f"BatchNorm cannot take a mean and a spread from train.batch_size = {batch_size}. Set "
            f"{FEWEST_FOR_BATCHNORM} or more, or use LayerNormalization."
        )
    try:
        conflicts.check(config)
    except ValueError as error:
        raise InputError(f"The model was compiled with an optimiser. {error}") from error
    return config


def follows_model(config: Config, keys: dict[str, Any]) -> bool:
    """Whether [train] has the values that stand for the model's optimiser."""
    return config.train.model_dump(include=set(keys)) == keys


def uses_own_optimizer(config: Config, model: GlobalModel) -> bool:
    return config.train.optimizer == "compiled" or follows_model(config, optimizer_keys(model))


def class_weights(config: Config, schema: Schema, targets: list[LabelStats]) -> list[float] | None:
    """One for each class."""
    if (given := config.train.class_weight) is None:
        return None
    if schema.task == "regression":
        raise InputError("train.class_weight needs classes. Prepare the data with --weight-column.")
    if given == "balanced":
        return _balancing(schema.classes, targets)
    weights = [item for item in given if isinstance(item, float)]
    if weights and len(weights) != schema.classes:
        raise InputError(
            f"train.class_weight has {len(weights)} weights, and the data {schema.classes} classes."
        )
    weights = weights or [1.0] * schema.classes
    for name, weight in (item for item in given if isinstance(item, tuple)):
        weights[_class_number(name, schema)] = weight
    if not any(weights):
        raise InputError("train.class_weight is 0 for every class, so nothing would be learnt.")
    return weights


def _balancing(classes: int, targets: list[LabelStats]) -> list[float]:
    """Every class that has training samples then weighs the same in all, with any sample weights
    counted, and the total stays as it was."""
    totals = [math.fsum((t.weights or t.counts).get(c, 0) for t in targets) for c in range(classes)]
    each = math.fsum(totals) / max(1, sum(map(bool, totals)))
    # To float32, so that it does not matter how the users are spread over nodes.
    return [float(np.float32(each / total)) if total else 1.0 for total in totals]


def _class_number(name: str, schema: Schema) -> int:
    """By its name, or else by its number, as in Keras."""
    for names in (schema.labels, tuple(map(str, range(schema.classes)))):
        if name in names:
            return names.index(name)
    raise InputError(f"train.class_weight: {name!r} is no class. {suggest(name, schema.labels)}")
