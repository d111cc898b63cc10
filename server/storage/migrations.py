"""Bringing what an earlier release stored up to today's formats and rules.

A record is upgraded in memory whenever it is read. A checkpoint is upgraded when its run resumes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fedpace.common.config import Config
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.partition import Frozen
from fedpace.common.model.weights import sha256
from fedpace.common.protocol.messages import EngineId
from fedpace.server.state import PartState, ServerState

RUN_FORMAT = 7


def upgrade_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a run.json in an earlier format as those of today's."""
    fields = _to_format_4(fields) if fields["format"] < 4 else fields
    fields = _to_format_5(fields) if fields["format"] < 5 else fields
    # Formats 6 and 7 only add what an earlier release would misread: a roster, and a multitask.
    return fields | {"format": RUN_FORMAT}


def _to_format_4(fields: dict[str, Any]) -> dict[str, Any]:
    if not fields.get("dataset"):
        # It never met its data, so nothing that it computed is left.
        return {key: value for key, value in fields.items() if key != "engine"}
    is_private = bool(fields["config"].get("privacy", {}).get("clip"))
    return fields | {
        "engine": {"name": "tensorflow", "arithmetic": 1} | fields.get("engine", {}),
        "privacy_unverified": is_private and fields.get("privacy_rules", 1) < 2,
        "earlier_methods": list(_earlier_methods(fields, is_private)),
    }


def _to_format_5(fields: dict[str, Any]) -> dict[str, Any]:
    """Write down the defaults that the run had, which are no longer the defaults."""
    privacy, added = dict(fields["config"].get("privacy", {})), dict[str, Any]()
    if privacy.get("clip") and fields.get("dataset"):
        privacy["sampling"] = "fixed"
        if multiplier := fields.get("noise_multiplier"):
            added["calibration"] = {"noise_multiplier": multiplier}
        if privacy.get("noise") == "secret" and fields.get("status") != "complete":
            added["redrawn_rounds"] = None
    return fields | added | {"config": fields["config"] | {"privacy": privacy}}


def _earlier_methods(fields: dict[str, Any], is_private: bool) -> Iterator[str]:
    def key(name: str, default: Any = None) -> Any:
        table, _, member = name.partition(".")
        return fields["config"].get(table, {}).get(member, default)

    rules, selector = fields.get("algorithm_rules", 1), key("selection.name", "uniform")
    if rules < 2 and key("algorithm.mu_rule") == "adaptive":
        yield "Its adaptive mu followed each cohort's loss, and not that of a fixed set of users."
    if rules < 2 and key("algorithm.normalize") and key("algorithm.mu"):
        yield "Its mu shortened FedNova's step."
    if (
        rules < 3
        and selector == "oort"
        and key("train.steps")
        and key("train.batch_size") != "full"
    ):
        yield "Oort explored users by their whole size, and not by the samples that they train on."
    if is_private and key("stragglers.share") and fields.get("privacy_rules", 1) < 2:
        yield "Its stragglers were drawn in order of users' sizes, and not of their ids."
    chances = (device.get("availability", 1) < 1 for device in key("fleet.devices", []))
    is_asynchronous = key("algorithm.schedule") in ("fedbuff", "fedasync")
    picks = (
        any(chances)
        or key("fleet.trace")
        or is_asynchronous
        or selector in ("oort", "power-of-choice")
    )
    if fields["dataset"]["users"] > MANY_USERS and picks and not fields.get("draws_by_trial"):
        yield "Its users were drawn from a list of all candidates, and not by rejection sampling."


def numerics_changes(engine: EngineId, is_custom: bool, model: GlobalModel) -> Iterator[str]:
    """Yield what an engine's numerics version did to such a model differently from today's."""
    if engine.arithmetic < 2 and is_custom:
        yield "Its loss took the model's outputs for logits, whatever Keras's `fit` would use."
    if engine.arithmetic < 3 and engine.name == "tensorflow":
        yield "Its numerics version did not compile dense models, which moves their low bits."
    if engine.arithmetic < 4 and model.needs_large_batches:
        yield "Its numerics version gave BatchNorm batches that were too small for it."
    if engine.arithmetic < 5 and model.frozen.arrays:
        yield "Its numerics version ran frozen layers in every step, which can move low bits."
    elif engine.arithmetic < 6 and (model.frozen.arrays or model.has_convolutions_or_attention):
        yield "Its numerics version batched samples in another way, which can move low bits."


def upgrade_checkpoint_facts(
    facts: dict[str, Any], count_rows: Callable[[int], int]
) -> dict[str, Any]:
    """Return a checkpoint's facts with those that earlier formats lacked."""
    rows = {} if "ledger_rows" in facts else {"ledger_rows": count_rows(facts["round"])}
    return {"watch": {}, "clock": 0, "flights": [], "seen": {}, "node_states": {}} | rows | facts


def first_release_rows(config: Config, rounds: list[int], last: int) -> int:
    """Return how many ledger rows a format 1 run wrote up to a round, given the rounds of those
    that are there. Its cohorts all had one size, unless devices were available by chance."""
    if any(device.availability < 1 for device in config.fleet.members):
        return len(rounds)
    return last * max(Counter(rounds).values(), default=0)


def without_frozen(state: ServerState, frozen: Frozen, count: int) -> ServerState:
    """Return a state with only the model's `count` other weights. Under numerics version 1,
    checkpoints held the frozen ones too."""
    if not frozen.arrays or len(state.weights) != count + len(frozen.arrays):
        return state
    if sha256(Frozen.among(state.weights, frozen.by_position).arrays) != frozen.sha256:
        raise InputError(
            "The checkpoint's frozen weights are not those that the model's code builds now. Put "
            "back whatever that code loads, or start a new run."
        )
    return replace(state, weights=frozen.non_frozen(state.weights))


def without_cohort_losses(state: ServerState) -> ServerState:
    """Return a state whose adaptive mu keeps its value, and forgets the cohorts' losses that it
    followed in the first release."""
    if not (part := state.parts.get("adaptive-mu")):
        return state
    mu = {key: array for key, array in part.arrays.items() if key == "mu"}
    return replace(state, parts=state.parts | {"adaptive-mu": PartState(mu, {})})
