"""Checks of values that span several tables. Conflicts between parts are in server/assembly.py."""

import math
from operator import attrgetter
from typing import TYPE_CHECKING

from fedpace.common.config.algorithm import Algorithm
from fedpace.common.config.key_rules import KEY_RULES
from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.errors import suggest
from fedpace.common.model.pretrained.files import is_pretrained
from fedpace.common.plugins import Plugin
from fedpace.common.tasks.metrics import METRICS, out_of_range

if TYPE_CHECKING:
    from fedpace.common.config.experiment import Config


def check(config: "Config") -> None:
    """Raise ValueError, with the reason, if the config's tables do not fit together."""
    for rule in (_tables_agree, _schedule_fits, _baseline_fits, _secure_aggregation_fits):
        rule(config)
    _widths_fit(config)


def _tables_agree(config: "Config") -> None:
    if config.stragglers.share and config.stragglers.unit == "epoch" and config.train.steps:
        raise ValueError(
            'stragglers.unit = "epoch" needs train.epochs. Set that in place of train.steps.'
        )
    if leak := _privacy_leak(config):
        raise ValueError(f"The privacy guarantee would not hold: {leak}. Change that setting.")
    optimizer, lr = config.train.optimizer, config.train.lr
    if optimizer == "sgd" and (lr or 0) * (config.algorithm.ditto_lambda or 0) > 2:
        raise ValueError(
            "algorithm.ditto_lambda times train.lr is over 2, so users' own models would "
            "diverge. Lower one of them."
        )
    if config.eval.metric not in (None, *METRICS) and not Plugin.named(config.model.name):
        raise ValueError(
            f"eval.metric = {config.eval.metric!r} should be one of {', '.join(METRICS)}, or a "
            f"metric of your own model. {suggest(str(config.eval.metric), METRICS)}"
        )
    has_ranks = (config.model.tune, config.submodel.rule) == ("lora", "nested")
    if config.submodel.is_on and is_pretrained(config.model.name) and not has_ranks:
        raise ValueError(
            "In a pretrained model, a device's width is its share of the adapters' rank. Set "
            "model.tune=lora and algorithm.name=heterofl, or give every device the whole model."
        )
    for key in ("target", "tolerance"):
        if cause := out_of_range(f"stop.{key}", getattr(config.stop, key), config.eval.metric):
            raise ValueError(cause)
    if config.stop.early and not config.eval.validation:
        raise ValueError(
            "stop.target and stop.patience need validation data. Set eval.validation, such as 0.1."
        )


def _schedule_fits(config: "Config") -> None:
    algorithm, train = config.algorithm, config.train
    if train.concurrency and not algorithm.is_asynchronous:
        raise ValueError(
            "train.concurrency does nothing in synchronous rounds. It goes with "
            "algorithm.name or algorithm.schedule = fedbuff or fedasync."
        )
    if algorithm.is_asynchronous and config.fleet.over_selection:
        raise ValueError(
            f"fleet.over_selection shortens a round's wait, and {algorithm.schedule} waits for "
            "nobody. Raise train.concurrency instead."
        )
    if algorithm.is_asynchronous and algorithm.aggregate != "mean" and train.clients_per_round < 3:
        raise ValueError(
            f"algorithm.aggregate = {algorithm.aggregate} needs a buffer of 3 or more to set "
            "anything aside. Raise train.clients_per_round."
        )
    if algorithm.krum_keep and train.clients_per_round < 3:
        raise ValueError("Krum needs 3 or more updates to compare. Raise train.clients_per_round.")
    if (algorithm.krum_keep or 0) > train.clients_per_round:
        raise ValueError("algorithm.krum_keep is more than train.clients_per_round. Lower it.")
    if (config.selection.candidates or math.inf) < config.cohort:
        raise ValueError(
            f"selection.candidates is fewer than the {config.cohort} to be chosen. Raise it."
        )
    if train.lr_decay_rounds == ROUND_LIMIT:
        raise ValueError(
            "The number of rounds within stop.fleet_seconds is not known beforehand, so "
            "train.lr_schedule needs train.lr_decay_rounds."
        )


def _baseline_fits(config: "Config") -> None:
    baseline, defaults = config.algorithm.baseline, Algorithm().model_dump()
    if not baseline:
        return
    defining = ["name", "partial_work", "schedule" if baseline == "central" else "personal"]
    settings = config.algorithm.model_dump(exclude=set(defining))
    unused = [f"algorithm.{key}" for key, value in settings.items() if value != defaults[key]]
    others = {
        "A custom algorithm": config.algorithm.is_custom,
        "train.part": config.train.part,
        "submodel.rule": config.submodel.is_on,
        "faults.share": config.faults.share,
        "train.planner": baseline == "central" and config.train.planner,
        "measure.inexactness": config.measure.inexactness,
        "privacy.secure_aggregation": config.privacy.secure_aggregation,
        "privacy.clip": config.privacy.clip,
        "compression.method": config.compression.method != "none",
        "selection.name": baseline == "central" and config.selection.name != "uniform",
    }
    for key in [*(key for key, is_set in others.items() if is_set), *unused]:
        raise ValueError(
            f"{key} has no meaning for {baseline}, which federates nothing. Remove it."
        )
    if baseline == "central" and config.stop.fleet_seconds:
        raise ValueError(
            'central has no devices to time. Give it rounds, and stop.fleet_seconds = "".'
        )


def _secure_aggregation_fits(config: "Config") -> None:
    if config.privacy.secure_aggregation and config.train.clients_per_round < 2:
        raise ValueError(
            "privacy.secure_aggregation hides nothing in a cohort of 1, although the server sees "
            "only the sum. Raise train.clients_per_round."
        )
    if config.privacy.secure_aggregation and config.eval.users == 1:
        raise ValueError(
            "privacy.secure_aggregation hides nothing in the scores of 1 user, although the server "
            "sees only the sum. Raise eval.users."
        )
    if config.privacy.neighbours and config.needs_complete_graph:
        raise ValueError(
            "With privacy.clip, and work that may be dropped for a user's data, all users are "
            "neighbours. Leave out privacy.neighbours, or set train.steps."
        )


def _widths_fit(config: "Config") -> None:
    submodel, train = config.submodel, config.train
    if submodel.width == "auto" and not config.stragglers.deadline:
        raise ValueError(
            "submodel.width = auto fits each model to the deadline. Set stragglers.deadline, which "
            "can be auto too."
        )
    if submodel.widths and submodel.width != "auto" and not train.planner:
        raise ValueError(
            "submodel.widths are what submodel.width=auto or a train.planner chooses from. Set one "
            "of those, or give each device its `width`."
        )
    if submodel.rule == "planner" and not train.planner:
        raise ValueError(
            "submodel.rule = planner does nothing without train.planner. Set that too."
        )
    if (train.lanes or 1) > 1 and config.trains_alone:
        raise ValueError(
            "With sub-models, faulty users or a planner, users train one at a time. Remove "
            "train.lanes."
        )


def _privacy_leak(config: "Config") -> str | None:
    if not (method := config.privacy.method):
        return None
    if config.rounds == ROUND_LIMIT and method != "gaussian":
        return "the noise depends on the number of rounds, so stop.fleet_seconds needs rounds too"
    if method == "dp-sgd" and config.fleet.class_groups:
        return "a device that is tied to classes needs a count of each site's labels"
    leaks = (rule.leak(attrgetter(key)(config), method) for key, rule in KEY_RULES.items())
    return next(filter(None, leaks), None)
