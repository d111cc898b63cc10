"""Which weights are each user's own: FedPer (Arivazhagan et al. 2019, arXiv:1912.00818), FedBN
(Li et al. 2021, arXiv:2102.07623), Ditto, and training alone."""

import re

from fedpace.common.config import Algorithm
from fedpace.common.errors import InputError, suggest
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.partition import Layer
from fedpace.common.protocol.messages import Personal


def personal_weights(algorithm: Algorithm, model: GlobalModel) -> Personal | None:
    if algorithm.personal == "none":
        return None
    if algorithm.personal in ("ditto", "local"):
        return Personal(positions=list(range(model.trainable.count)), pull=algorithm.ditto_lambda)
    positions = {place for layer in personal_layers(algorithm, model) for place in layer.positions}
    if positions >= set(model.trainable.positions):
        raise InputError(
            f"Under {algorithm.personal} every layer of this model would be personal, so nothing "
            "would be shared. Use one with more layers, such as model.name=mlp, or "
            "algorithm.name=local."
        )
    return Personal(positions=sorted(positions))


def personal_layers(algorithm: Algorithm, model: GlobalModel) -> list[Layer]:
    """Empty unless only some are."""
    if algorithm.personal == "fedper":
        return [_named(name, model) for name in (algorithm.personal_layers or "-1").split(",")]
    if algorithm.personal != "fedbn":
        return []
    if not (found := [layer for layer in model.layers if layer.is_batchnorm]):
        raise InputError("fedbn keeps BatchNorm at home, and this model has none that trains.")
    return found


def _named(name: str, model: GlobalModel) -> Layer:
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
