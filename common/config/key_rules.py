"""What each config key means for replay, resume and privacy. A test holds every key to a row."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from common.own_code import OwnCode


class Replay(Enum):
    FIXED = auto()
    """The ledger holds only for these very cohorts, planned steps and stragglers."""
    RETRAINS = auto()
    HARMLESS = auto()
    """It leaves every round's model as it is."""


class Resume(Enum):
    FIXED = auto()
    MOVES = auto()
    """A path may change, as the run checks what it leads to."""
    GROWS = auto()
    FREE = auto()


Leak = Callable[[Any], str | None]
"""Takes the key's value, and says why it would void the privacy guarantee, if it would."""


class Rule(NamedTuple):
    replay: Replay
    resume: Resume
    leak: Leak


def _safe(value: Any) -> None:
    return None


def _unless(allowed: Any, reason: str) -> Leak:
    return lambda value: None if value == allowed else reason.format(value)


def _own_algorithm(name: str) -> str | None:
    reason = "an algorithm of your own sees users' updates without noise"
    return reason if OwnCode.named(name) else None


def _personal(kind: str) -> str | None:
    reason = f"under {kind}, a user's own layers carry its data into its later updates"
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
_SCHEDULE = _unless("synchronous", "{} takes no uniform sample, but quick users more often")
_SELECTION = _unless("uniform", "selection.name = {} draws no uniform sample of users")
_TRACE = _unless(None, "fleet.trace makes the sample of users uneven")
_BUDGET = _unless(None, "stop.fleet_seconds makes the number of rounds follow users' data")
_FEEDBACK = _unless(False, "compression.error_feedback carries a user's update into later rounds")

KEY_RULES = {
    "seed": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "rounds": Rule(Replay.HARMLESS, Resume.GROWS, _safe),
    "data.path": Rule(Replay.HARMLESS, Resume.MOVES, _safe),
    "model.name": Rule(Replay.RETRAINS, Resume.MOVES, _safe),
    "model.weights": Rule(Replay.RETRAINS, Resume.MOVES, _safe),
    "algorithm.name": Rule(Replay.RETRAINS, Resume.MOVES, _own_algorithm),
    "algorithm.mu": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.mu_rule": Rule(Replay.RETRAINS, Resume.FIXED, _ADAPTIVE_MU),
    "algorithm.partial_work": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.aggregate": Rule(Replay.RETRAINS, Resume.FIXED, _AGGREGATE),
    "algorithm.weighting": Rule(Replay.RETRAINS, Resume.FIXED, _WEIGHTING),
    "algorithm.correction": Rule(Replay.RETRAINS, Resume.FIXED, _SCAFFOLD),
    "algorithm.normalize": Rule(Replay.RETRAINS, Resume.FIXED, _FEDNOVA),
    "algorithm.trim": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.server": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.server_lr": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.beta1": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.beta2": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.tau": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.schedule": Rule(Replay.FIXED, Resume.FIXED, _SCHEDULE),
    "algorithm.max_staleness": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "algorithm.staleness": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.staleness_power": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.staleness_knee": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.staleness_slope": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.alpha": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.personal": Rule(Replay.RETRAINS, Resume.FIXED, _personal),
    "algorithm.personal_layers": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.ditto_lambda": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "algorithm.options": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.clients_per_round": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "train.concurrency": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "train.epochs": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "train.steps": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "train.batch_size": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "train.optimizer": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.lr": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.lr_schedule": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.lr_decay": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.lr_decay_rounds": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.momentum": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.weight_decay": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.clip": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.class_weight": Rule(Replay.RETRAINS, Resume.FIXED, _class_weight),
    "train.objective": Rule(Replay.RETRAINS, Resume.MOVES, _safe),
    "train.options": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.device": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.engine": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "train.lanes": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "selection.name": Rule(Replay.FIXED, Resume.MOVES, _SELECTION),
    "selection.explore": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.explore_decay": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.explore_floor": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.pace": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.penalty": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.candidates": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.loss": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "selection.options": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "stragglers.share": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "stragglers.unit": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "stragglers.deadline": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "stragglers.grace": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "fleet.name": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "fleet.file": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "fleet.devices": Rule(Replay.FIXED, Resume.FIXED, _availability),
    "fleet.clock": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "fleet.over_selection": Rule(Replay.FIXED, Resume.FIXED, _OVER_SELECTION),
    "fleet.trace": Rule(Replay.FIXED, Resume.MOVES, _TRACE),
    "fleet.trace_period": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "privacy.clip": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "privacy.noise_multiplier": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "privacy.epsilon": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "privacy.public_schema": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "privacy.secure_aggregation": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "privacy.neighbours": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "privacy.threshold": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "privacy.range": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "privacy.delta": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "privacy.noise": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "compression.method": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "compression.share": Rule(Replay.RETRAINS, Resume.FIXED, _safe),
    "compression.error_feedback": Rule(Replay.RETRAINS, Resume.FIXED, _FEEDBACK),
    "eval.every": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "eval.users": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "eval.validation": Rule(Replay.FIXED, Resume.FIXED, _safe),
    "eval.metric": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "eval.better": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "eval.finetune_epochs": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "eval.finetune_lr": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "measure.dissimilarity": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "measure.inexactness": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "stop.target": Rule(Replay.HARMLESS, Resume.FIXED, _STOPPING),
    "stop.patience": Rule(Replay.HARMLESS, Resume.FIXED, _STOPPING),
    "stop.tolerance": Rule(Replay.HARMLESS, Resume.FIXED, _safe),
    "stop.fleet_seconds": Rule(Replay.FIXED, Resume.FIXED, _BUDGET),
    "nodes.wait": Rule(Replay.HARMLESS, Resume.FREE, _safe),
    "nodes.timeout": Rule(Replay.HARMLESS, Resume.FREE, _safe),
    "log.tensorboard": Rule(Replay.HARMLESS, Resume.FREE, _safe),
}


def rule_of(key: str) -> Rule:
    """A key within a table of options has that table's rule."""
    return KEY_RULES[".".join(key.split(".")[:2])]
