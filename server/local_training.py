"""What the model and the data settle: the optimiser, class weights and personal weights."""

import math
import re
from typing import Any

import numpy as np

from fedpace.common.config import Algorithm, Config, conflicts
from fedpace.common.config.train import SGD_LR
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, suggest
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.partition import Layer
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.protocol.messages import Personal
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM

PLAIN_SGD = {"optimizer": "sgd", "lr": SGD_LR, "momentum": 0.0}


def optimizer_keys(model: GlobalModel) -> dict[str, Any]:
    """Return the keys of [train] that stand for the model's compiled optimiser."""
    if not (compiled := model.optimizer):
        return PLAIN_SGD
    if compiled.sgd_momentum is None:
        return {"optimizer": "compiled", "lr": compiled.lr, "momentum": 0.0}
    return {"optimizer": "sgd", "lr": compiled.lr, "momentum": compiled.sgd_momentum}


def with_optimizer(config: Config, keys: dict[str, Any]) -> Config:
    """Return the config with those keys, if it leaves the choice to the model."""
    return config if config.train.lr else config.with_values(train=keys)


def settled(config: Config, model: GlobalModel) -> Config:
    """Return the config with the optimiser and the rate that users will train with."""
    compiled = model.optimizer
    if config.train.optimizer == "compiled" and compiled and compiled.unsupported:
        raise InputError(
            f"The model's compiled {compiled.name} has {compiled.unsupported[0]}, which a run "
            "cannot "
            "follow: "
            "each user's training starts afresh, at one rate. Compile it without, or set "
            "train.optimizer and train.lr. train.lr_schedule changes the rate between rounds."
        )
    if not (config.train.lr or not compiled or compiled.lr):
        raise InputError(f"The model's compiled {compiled.name} has a rate of 0. Set train.lr.")
    config = with_optimizer(config, optimizer_keys(model))
    if config.train.optimizer == "compiled" and not compiled:
        raise InputError("train.optimizer is compiled, and the model has none. Set sgd or adam.")
    try:
        conflicts.check(config)
    except ValueError as error:
        raise InputError(f"The model was compiled with an optimiser. {error}") from error
    return config


def check_batch_size(config: Config, model: GlobalModel) -> None:
    """Refuse batches that are too small for the model's BatchNorm."""
    size = config.train.batch_size
    if model.needs_large_batches and size != "full" and size < FEWEST_FOR_BATCHNORM:
        raise InputError(
            f"BatchNorm cannot take a mean and a variance from train.batch_size = {size}. Set "
            f"{FEWEST_FOR_BATCHNORM} or more, or use LayerNormalization."
        )


def follows_model(config: Config, keys: dict[str, Any]) -> bool:
    """Return whether [train] has the values that stand for the model's optimiser."""
    return config.train.model_dump(include=set(keys)) == keys


def uses_compiled_optimizer(config: Config, model: GlobalModel) -> bool:
    """Return whether users train as the model was compiled to."""
    return config.train.optimizer == "compiled" or follows_model(config, optimizer_keys(model))


def class_weights(config: Config, schema: Schema, targets: list[LabelStats]) -> list[float] | None:
    """Return a weight for each class, if train.class_weight is set."""
    if (given := config.train.class_weight) is None:
        return None
    if schema.task != "classification":
        raise InputError(
            "train.class_weight needs one class for each sample. Prepare the data with "
            "--weight-column."
        )
    if given == "balanced":
        return _balancing(schema.classes, targets)
    weights = [item for item in given if isinstance(item, float)]
    if weights and len(weights) != schema.classes:
        raise InputError(
            f"train.class_weight has {len(weights)} weights, and the data {schema.classes} "
            "classes. "
            "Give one for each class."
        )
    weights = weights or [1.0] * schema.classes
    for name, weight in (item for item in given if isinstance(item, tuple)):
        weights[_class_number(name, schema)] = weight
    if not any(weights):
        raise InputError(
            "train.class_weight is 0 for every class, so nothing would be learnt. Raise one."
        )
    return weights


def _balancing(classes: int, targets: list[LabelStats]) -> list[float]:
    """Return weights by which all classes with training samples weigh the same, with any sample
    weights counted, and the total stays as it was."""
    totals = [math.fsum((t.weights or t.counts).get(c, 0) for t in targets) for c in range(classes)]
    each = math.fsum(totals) / max(1, sum(map(bool, totals)))
    # To float32, so that it does not matter how the users are spread over nodes.
    return [float(np.float32(each / total)) if total else 1.0 for total in totals]


def _class_number(name: str, schema: Schema) -> int:
    """Return a class by its name, or else by its number, as in Keras."""
    for names in (schema.labels, tuple(map(str, range(schema.classes)))):
        if name in names:
            return names.index(name)
    raise InputError(f"train.class_weight: {name!r} is no class. {suggest(name, schema.labels)}")


def personal_weights(algorithm: Algorithm, model: GlobalModel) -> Personal | None:
    """Return the weights that are personal under FedPer (Arivazhagan et al. 2019,
    arXiv:1912.00818), FedBN (Li et al. 2021, arXiv:2102.07623), Ditto or local training."""
    if algorithm.personal == "none":
        return None
    if algorithm.personal in ("ditto", "local"):
        return Personal(positions=list(range(model.trainable.count)), pull=algorithm.ditto_lambda)
    positions = {
        position for layer in personal_layers(algorithm, model) for position in layer.positions
    }
    if positions >= set(model.trainable.positions):
        raise InputError(
            f"Under algorithm.personal={algorithm.personal} every layer of this model would be "
            "personal, so nothing "
            "would be shared. Use one with more layers, such as model.name=mlp, or "
            "algorithm.name=local."
        )
    return Personal(positions=sorted(positions))


def personal_layers(algorithm: Algorithm, model: GlobalModel) -> list[Layer]:
    """Return the personal layers, if only some of the model's are."""
    if algorithm.personal == "fedper":
        return [
            _layer_named(name, model) for name in (algorithm.personal_layers or "-1").split(",")
        ]
    if algorithm.personal != "fedbn":
        return []
    if not (found := [layer for layer in model.layers if layer.is_batchnorm]):
        raise InputError(
            "algorithm.personal=fedbn needs a trainable BatchNormalization layer, and the model "
            "has none. Add one, or use fedper."
        )
    return found


def _layer_named(name: str, model: GlobalModel) -> Layer:
    trainable = set(model.trainable.positions)
    counted = [layer for layer in model.layers if layer.is_leaf and trainable & {*layer.positions}]
    names = [layer.name for layer in model.layers]
    if re.fullmatch(r"-[1-9]\d{0,5}", name) and -int(name) <= len(counted):
        return counted[int(name)]
    if names.count(name) == 1:
        return model.layers[names.index(name)]
    cause = "several layers have" if name in names else "no layer that trains has"
    hint = suggest(name, names) if names and name not in names else ""
    raise InputError(
        f"algorithm.personal_layers: {cause} the name {name!r}. {hint} The layers are "
        f"{', '.join(names)[-500:]}, and -1 is the last."
    )
