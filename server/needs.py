"""Refusing a config in which one part withholds what another needs."""

from collections.abc import Iterator, Mapping, Set
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.common.objective import Objective
from fedpace.common.parts import ClientPart, Need, Part
from fedpace.server.aggregation.robust import RobustAggregator
from fedpace.server.aggregation.secure import SecureAggregator
from fedpace.server.algorithms.base import AlgorithmPart
from fedpace.server.algorithms.pipeline import CUSTOM_PART, overrides
from fedpace.server.planning.base import Planner
from fedpace.server.privacy.noisy_sum import NoisySum
from fedpace.server.privacy.sites import SiteBudgets
from fedpace.server.selection.base import Selector
from fedpace.server.submodels import Submodels


class Plugins(NamedTuple):
    """The parts that can be made before any node has joined, custom ones among them."""

    algorithm: dict[str, AlgorithmPart]
    selector: Selector
    client_part: ClientPart | None
    planner: Planner | None = None


class _Declaration(NamedTuple):
    needs: Set[Need] = frozenset()
    withholds: Mapping[Need, str] = {}


def _declared(part: Part, need: Need, is_implied: bool) -> _Declaration:
    """Return a part's declaration, with a need that its hooks may imply."""
    return _Declaration({*part.needs, need} if is_implied else part.needs, part.withholds)


def check_needs(
    config: Config,
    plugins: Plugins,
    codec: type[Part],
    buffer: type[Part] | None,
    objective: Objective | None,
) -> None:
    """Raise InputError, with both settings and the reason, if two parts conflict."""
    declared = dict(_declarations(config, plugins, codec, buffer))
    if objective and objective.wants_previous:
        title = f"train.objective = {Path(str(config.train.objective)).name}"
        declared[title] = _Declaration({Need.CLIENT_STATE, Need.WHOLE_MODEL})
    for (first, needing), (second, withholding) in permutations(declared.items(), 2):
        for need, reason in withholding.withholds.items():
            if need in needing.needs:
                raise InputError(
                    f"{first} needs {need.value}, and under {second} {reason}. Change one of them."
                )


def _declarations(
    config: Config, plugins: Plugins, codec: type[Part], buffer: type[Part] | None
) -> Iterator[tuple[str, Part | type[Part] | _Declaration]]:
    """Yield what each chosen part declares, under the setting that chose it."""
    algorithm, train, individual = config.algorithm, config.train, {Need.INDIVIDUAL_UPDATES}
    whole_model = _Declaration({Need.WHOLE_MODEL})
    titles = {
        "scaffold": "SCAFFOLD (algorithm.correction)",
        "fednova": "FedNova (algorithm.normalize)",
        "adaptive-mu": "algorithm.mu_rule = adaptive",
    }
    for name, part in plugins.algorithm.items():
        title = (
            f"algorithm.name = {algorithm.title}" if name == CUSTOM_PART else titles.get(name, name)
        )
        # A user's own variate would take in a custom correction, which the server's would not.
        hooks = ["contribution"] + ["correction"] * ("scaffold" in plugins.algorithm)
        sees_users = name == CUSTOM_PART and any(overrides(part, hook) for hook in hooks)
        yield title, _declared(part, Need.INDIVIDUAL_UPDATES, sees_users)
        if name == CUSTOM_PART and overrides(part, "probes"):
            yield (
                f"{title}, with its `probes`,",
                _Declaration({Need.INDIVIDUAL_LOSSES, Need.WHOLE_MODEL}),
            )
    selector = plugins.selector
    title = f"selection.name = {Path(config.selection.name).name}"
    yield title, _declared(selector, Need.INDIVIDUAL_LOSSES, selector.wants_loss_rms)
    if client := plugins.client_part:
        has_state = type(client).init_state is not ClientPart.init_state
        title = f"train.part = {Path(str(train.part)).name}"
        yield title, _declared(client, Need.CLIENT_STATE, has_state)
        if has_state:
            yield f"{title}, with its state,", whole_model
    if planner := plugins.planner:
        yield f"train.planner = {Path(str(train.planner)).name}", planner
    if config.submodel.is_on:
        yield f"submodel.rule = {config.submodel.rule}", Submodels
    for key in (key for key, needs_all in _whole_model_keys(config).items() if needs_all):
        yield key, whole_model
    yield f"compression.method = {config.compression.method}", codec
    if algorithm.aggregate != "mean":
        yield f"algorithm.aggregate = {algorithm.aggregate}", RobustAggregator
    if buffer:
        yield f"algorithm.schedule = {algorithm.schedule}", buffer
    if config.privacy.secure_aggregation:
        yield "privacy.secure_aggregation", SecureAggregator
    if config.privacy.protects_users:
        yield "privacy.clip", NoisySum
    elif config.privacy.method:
        yield "privacy.unit = sample", SiteBudgets
    for key in (key for key, is_set in config.measure if is_set):
        yield f"measure.{key}", _Declaration(individual | {Need.WHOLE_MODEL})
    # Without a rate, the model has yet to say which optimiser it has.
    if train.optimizer != "sgd" and train.lr:
        reason = "users do not train with train.optimizer=sgd"
        yield (
            f"train.optimizer = {train.optimizer}",
            _Declaration(withholds={Need.PLAIN_SGD: reason}),
        )


def _whole_model_keys(config: Config) -> dict[str, object]:
    return {
        f"algorithm.personal = {config.algorithm.personal}": config.algorithm.personal != "none",
        "eval.finetune_epochs": config.eval.finetune_epochs,
        f"selection.loss = {config.selection.loss}": config.selection.loss in ("full", "batch"),
    }
