"""What each config key means for replay, resume and privacy. A test holds every key to a row."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from fedpace.common.config.privacy import Method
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


Leak = Callable[[Any, Method], str | None]
"""A function that takes a key's value and returns why it would void that method's privacy
guarantee, or None."""


class Rule(NamedTuple):
    """What one key means for replay, resume and privacy."""

    replay: OnReplay
    resume: OnResume
    leak: Leak


USERS: tuple[Method, ...] = ("gaussian", "blt")
SAMPLED: tuple[Method, ...] = ("gaussian",)
SITES: tuple[Method, ...] = ("dp-sgd",)
ALL = (*USERS, *SITES)
_USE_BLT = ", which only privacy.mechanism=blt allows"


def _safe(value: Any, method: Method) -> None:
    return None


def _if(is_set: Callable[[Any], object], reason: str, under: tuple[Method, ...]) -> Leak:
    return lambda value, method: reason.format(value) if method in under and is_set(value) else None


def _unless(allowed: Any, reason: str, under: tuple[Method, ...] = USERS) -> Leak:
    return _if(lambda value: value != allowed, reason, under)


def _personal(kind: str, method: Method) -> str | None:
    if method in SITES:
        return "Ditto trains a second model on the samples" if kind == "ditto" else None
    reason = (
        f"under algorithm.personal = {kind}, a user's own layers carry its data into later updates"
    )
    return None if kind in ("none", "ditto") else reason


_CUSTOM = _if(
    Plugin.named, "a custom algorithm (algorithm.name) sees users' updates without noise", USERS
)
_AVAILABILITY = _if(
    lambda devices: any(device.availability < 1 for device in devices),
    f"a device's availability below 1 makes the sample of users uneven{_USE_BLT}",
    SAMPLED,
)
_CLASS_WEIGHT = _if(
    lambda weights: weights == "balanced",
    "train.class_weight = balanced follows all users' labels, so give the weights instead",
    ALL,
)
_AGGREGATE = _unless("mean", "algorithm.aggregate = {} is no sum that the noise would cover")
_WEIGHTING = _unless("uniform", "algorithm.weighting = {} lets a user count by its data")
_FEDNOVA = _unless(False, "FedNova (algorithm.normalize) scales the step by users' step counts")
_SCAFFOLD = _unless("none", "SCAFFOLD (algorithm.correction) keeps users' updates without noise")
_ADAPTIVE_MU = _unless("fixed", "algorithm.mu_rule = {} follows users' losses", ALL)
_STOPPING = _unless(None, "stop.target and stop.patience follow users' validation data", ALL)
_OVER_SELECTION = _unless(
    0, f"fleet.over_selection favours quick users over a uniform sample{_USE_BLT}", SAMPLED
)
_SCHEDULE = _unless("synchronous", "algorithm.schedule = {} samples quick users more often", ALL)
_SELECTION = _unless("uniform", "selection.name = {} draws no uniform sample of users")
_TRACE = _unless(None, f"fleet.trace makes the sample of users uneven{_USE_BLT}", SAMPLED)
_FAST_ONLY = _unless(None, "fleet.min_step_rate leaves fewer users than the noise is set for")
_BUDGET = _unless(
    None, f"stop.fleet_seconds makes the number of rounds follow users' data{_USE_BLT}", SAMPLED
)
_FEEDBACK = _unless(False, "compression.error_feedback carries a user's update into later rounds")
_OBJECTIVE = _unless(None, "train.objective may read all of a site's samples without noise", SITES)
_VALIDATION = _unless(0, "eval.validation scores training samples without noise", SITES)
_FINE_TUNING = _unless(0, "eval.finetune_epochs trains on the samples without noise", SITES)
_MEASURE = _unless(False, "the `measure` keys read the training samples without noise", SITES)
_DEADLINE = _if(
    lambda deadline: deadline == "auto",
    "stragglers.deadline = auto lets one user's size change the others' work",
    USERS,
)
_PLANNER = _unless(None, "train.planner may let one user's data change the others' work", ALL)
_SUBMODEL = _unless(
    "none", "the noise is calibrated for users who train every weight, and not for sub-models", ALL
)
_FAULTS = _unless(0, "faults.share draws its users from a list of them all", ALL)

KEY_RULES = {
    "seed": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "rounds": Rule(OnReplay.HARMLESS, OnResume.GROWS, _safe),
    "data.path": Rule(OnReplay.HARMLESS, OnResume.MOVES, _safe),
    "model.name": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "model.tune": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "model.rank": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "model.max_tokens": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "model.weights": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "algorithm.name": Rule(OnReplay.RETRAINS, OnResume.MOVES, _CUSTOM),
    "algorithm.mu": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.mu_rule": Rule(OnReplay.RETRAINS, OnResume.FIXED, _ADAPTIVE_MU),
    "algorithm.partial_work": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.aggregate": Rule(OnReplay.RETRAINS, OnResume.FIXED, _AGGREGATE),
    "algorithm.weighting": Rule(OnReplay.RETRAINS, OnResume.FIXED, _WEIGHTING),
    "algorithm.correction": Rule(OnReplay.RETRAINS, OnResume.FIXED, _SCAFFOLD),
    "algorithm.normalize": Rule(OnReplay.RETRAINS, OnResume.FIXED, _FEDNOVA),
    "algorithm.trim": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "algorithm.krum_keep": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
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
    "train.class_weight": Rule(OnReplay.RETRAINS, OnResume.FIXED, _CLASS_WEIGHT),
    "train.objective": Rule(OnReplay.RETRAINS, OnResume.MOVES, _OBJECTIVE),
    "train.options": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.part": Rule(OnReplay.RETRAINS, OnResume.MOVES, _safe),
    "train.part_options": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "train.planner": Rule(OnReplay.FIXED, OnResume.MOVES, _PLANNER),
    "train.planner_options": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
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
    "stragglers.deadline": Rule(OnReplay.FIXED, OnResume.FIXED, _DEADLINE),
    "stragglers.grace": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "submodel.rule": Rule(OnReplay.RETRAINS, OnResume.FIXED, _SUBMODEL),
    "submodel.width": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "submodel.widths": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "faults.share": Rule(OnReplay.RETRAINS, OnResume.FIXED, _FAULTS),
    "faults.kind": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "faults.factor": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "fleet.name": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.file": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.devices": Rule(OnReplay.FIXED, OnResume.FIXED, _AVAILABILITY),
    "fleet.step_cost": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.clock": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "fleet.over_selection": Rule(OnReplay.FIXED, OnResume.FIXED, _OVER_SELECTION),
    "fleet.min_step_rate": Rule(OnReplay.FIXED, OnResume.FIXED, _FAST_ONLY),
    "fleet.trace": Rule(OnReplay.FIXED, OnResume.MOVES, _TRACE),
    "fleet.trace_period": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.clip": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.noise_multiplier": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.epsilon": Rule(OnReplay.RETRAINS, OnResume.FIXED, _safe),
    "privacy.unit": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.mechanism": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.sampling": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.separation": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.colluders": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
    "privacy.dropouts": Rule(OnReplay.FIXED, OnResume.FIXED, _safe),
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
    "eval.validation": Rule(OnReplay.FIXED, OnResume.FIXED, _VALIDATION),
    "eval.metric": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.better": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "eval.finetune_epochs": Rule(OnReplay.HARMLESS, OnResume.FIXED, _FINE_TUNING),
    "eval.finetune_lr": Rule(OnReplay.HARMLESS, OnResume.FIXED, _safe),
    "measure.dissimilarity": Rule(OnReplay.HARMLESS, OnResume.FIXED, _MEASURE),
    "measure.inexactness": Rule(OnReplay.HARMLESS, OnResume.FIXED, _MEASURE),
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
