"""What each config key means for replay, resume and privacy. A test holds every key to a row."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from fedpace.common.plugins import Plugin


class OnReplay(Enum):
    """What changing a key means for a replay."""

    FIXED = auto()
    """It cannot change: the ledger holds only for the same cohorts, planned steps and
    stragglers."""
    RETRAINS = auto()
    HARMLESS = auto()
    """It leaves every round's model as it is."""


class OnResume(Enum):
    """Whether a key may change when a run resumes."""

    FIXED = auto()
    MOVES = auto()
    """A path may change, as the run checks what it leads to."""
    GROWS = auto()
    FREE = auto()


Leak = Callable[[Any], str | None]
"""A function that takes a key's value and returns why it would void the privacy guarantee, or
None."""


class Rule(NamedTuple):
    """What one key means for replay, resume and privacy."""

    replay: OnReplay
    resume: OnResume
    leak: Leak


def _safe(value: Any) -> None:
    return None


def _unless(allowed: Any, reason: str) -> Leak:
    return lambda value: None if value == allowed else reason.format(value)


def _custom_algorithm(name: str) -> str | None:
    reason = "a custom algorithm (algorithm.name) sees users' updates without noise"
    return reason if Plugin.named(name) else None


def _personal(kind: str) -> str | None:
    reason = (
        f"under algorithm.personal = {kind}, a user's own layers carry its data into later updates"
    )
    return None if kind in ("none", "ditto") else reason


def _availability(devices: list[Any]) -> str | None:
    reason = "a device's availability below 1 makes the sample of users uneven"
    return reason if any(device.availability < 1 for device in devices) else None


def _class_weight(weights: Any) -> str | None:
    reason = "train.class_weight = balanced follows all users' labels, so give the weights instead"
    return reason if weights == "balanced" else None


_AGGREGATE = _unless("mean", "algorithm.aggregate = {} is no sum that the noise would cover")
_WEIGHTING = _unless("uniform", "algorithm.weighting = {} lets a user count by its data")
_FEDNOVA = _unless(False, "FedNova (algorithm.normalize) scales the step by users' step counts")
_SCAFFOLD = _unless("none", "SCAFFOLD (algorithm.correction) keeps users' updates without noise")
_ADAPTIVE_MU = _unless("fixed", "algorithm.mu_rule = {} follows users' losses")
_STOPPING = _unless(None, "stop.target and stop.patience follow users' validation data")
_OVER_SELECTION = _unless(0, "fleet.over_selection favours quick users over a uniform sample")
_SCHEDULE = _unless("synchronous", "algorithm.schedule = {} samples quick users more often")
_SELECTION = _unless("uniform", "selection.name = {} draws no uniform sample of users")
_TRACE = _unless(None, "fleet.trace makes the sample of users uneven")
_BUDGET = _unless(None, "stop.fleet_seconds makes the number of rounds follow users' data")
_FEEDBACK = _unless(False, "compression.error_feedback carries a user's update into later rounds")

KEY_RULES = {
    "seed": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "rounds": Rule(OnReplay.HARMLESS, OnResume.GROWS, _safe),
    "data.path": Rule(OnReplay.HARMLESS, OnResume.MOVES, _safe),
    "model.name": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "model.weights": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "algorithm.name": Rule(OnReplay.RETRAINS, OnResume.MOVES, _custom_algorithm),
    "algorithm.mu": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.mu_rule": Rule(OnReplay.RETRAINS, OnResume.FIXED, _ADAPTIVE_MU),
    "algorithm.partial_work": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.aggregate": Rule(OnReplay.RETRAINS, OnResume.FIXED, _AGGREGATE),
    "algorithm.weighting": Rule(OnReplay.RETRAINS, OnResume.FIXED, _WEIGHTING),
    "algorithm.correction": Rule(OnReplay.RETRAINS, OnResume.FIXED, _SCAFFOLD),
    "algorithm.normalize": Rule(OnReplay.RETRAINS, OnResume.FIXED, _FEDNOVA),
    "algorithm.trim": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.server": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.server_lr": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.beta1": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.beta2": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.tau": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.schedule": Rule(OnReplay.FIXED, OnResume.FIXED, _SCHEDULE),
    "algorithm.max_staleness": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "algorithm.staleness": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.staleness_power": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.staleness_knee": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.staleness_slope": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.alpha": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.personal": Rule(OnReplay.RETRAINS, OnResume.FIXED, _personal),
    "algorithm.personal_layers": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.ditto_lambda": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.options": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.clients_per_round": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "train.concurrency": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "train.epochs": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "train.steps": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "train.batch_size": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "train.optimizer": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.lr": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.lr_schedule": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.lr_decay": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.lr_decay_rounds": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.momentum": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.weight_decay": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.clip": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.class_weight": Rule(OnReplay.RETRAINS, OnResume.FIXED, _class_weight),
    "train.objective": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "train.options": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.part": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "train.part_options": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.device": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.engine": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.lanes": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "selection.name": Rule(OnReplay.FIXED, OnResume.MOVES, _SELECTION),
    "selection.explore": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.explore_decay": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.explore_floor": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.pace": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.penalty": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.candidates": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.loss": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "selection.options": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "stragglers.share": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "stragglers.unit": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "stragglers.deadline": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "stragglers.grace": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.name": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.file": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.devices": Rule(OnReplay.FIXED, OnResume.FIXED, _availability),
    "fleet.clock": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.over_selection": Rule(OnReplay.FIXED, OnResume.FIXED, _OVER_SELECTION),
    "fleet.trace": Rule(OnReplay.FIXED, OnResume.MOVES, _TRACE),
    "fleet.trace_period": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.clip": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.noise_multiplier": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.epsilon": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.public_schema": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "privacy.secure_aggregation": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.neighbours": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.threshold": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.range": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.delta": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "privacy.noise": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "compression.method": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "compression.share": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "compression.error_feedback": Rule(OnReplay.RETRAINS, OnResume.FIXED, _FEEDBACK),
    "eval.every": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.users": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.validation": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "eval.metric": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.better": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.finetune_epochs": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.finetune_lr": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "measure.dissimilarity": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "measure.inexactness": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "stop.target": Rule(OnReplay.HARMLESS, OnResume.FIXED, _STOPPING),
    "stop.patience": Rule(OnReplay.HARMLESS, OnResume.FIXED, _STOPPING),
    "stop.tolerance": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "stop.fleet_seconds": Rule(OnReplay.FIXED, OnResume.FIXED, _BUDGET),
    "nodes.wait": Rule(OnReplay.HARMLESS, OnResume.FREE, _safe),
    "nodes.timeout": Rule(OnReplay.HARMLESS, OnResume.FREE, _safe),
    "log.tensorboard": Rule(OnReplay.HARMLESS, OnResume.FREE, _safe),
}


def rule_of(key: str) -> Rule:
    """Return a key's rule. A key within a table of options has that table's."""
    return KEY_RULES[".".join(key.split(".")[:2])]
