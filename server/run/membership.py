"""Sites that join a run between its rounds."""

from dataclasses import replace

import numpy as np

from fedpace.common.config import Config
from fedpace.common.protocol.handshake import NodeInfo
from fedpace.server.population import Population
from fedpace.server.privacy.checks import schema_leaks
from fedpace.server.privacy.guarantees import MOST_SITES, SITE_STEPS
from fedpace.server.state import PartState, ServerState


def why_closed(config: Config, population: Population, info: NodeInfo, users: int) -> str | None:
    """Return why a run cannot take that site, with so many users, if it cannot."""
    is_private = config.privacy.method == "dp-sgd"
    has_own_code = config.algorithm.is_custom or config.selection.is_custom or config.train.planner
    reasons = {
        "The server's noise is set for the first round's users.": config.privacy.protects_users,
        "The fleet was dealt out among the first round's users.": config.fleet.members,
        "The faulty users were drawn from the first round's users.": config.faults.share,
        "A custom server part may keep state for a fixed list of users.": has_own_code,
        "algorithm.name=central trains on one node.": config.algorithm.baseline == "central",
        f"DP-SGD takes up to {MOST_SITES} users.": is_private
        and len(population.users) + users > MOST_SITES,
        "The run has no sub-model of its --width.": info.width not in (None, 1, *population.widths),
        "It serves the built-in data.": info.builtin_data,
    }
    for leak in schema_leaks(config, info.provenance) if is_private else ():
        return f"The privacy guarantee would not hold: {leak}"
    return next((reason for reason, applies in reasons.items() if applies), None)


def carried_over(
    state: ServerState, config: Config, before: Population, after: Population
) -> ServerState:
    """Return the state for a round that has more users than the last."""
    if len(before.shards) == len(after.shards):
        return state
    parts = dict(state.parts)
    if steps := parts.get(SITE_STEPS):
        spent = dict(zip(before.trainable, steps.arrays["steps"].tolist(), strict=True))
        counts = np.array([spent.get(user, 0) for user in after.trainable])
        parts[SITE_STEPS] = PartState({"steps": counts}, {})
    if (part := parts.get("scaffold")) and "control" in part.arrays:
        # It is the mean of all users' variates, and those of the new users are 0.
        is_uniform = config.algorithm.weighting == "uniform"
        old, new = (len(p.sizes) if is_uniform else sum(p.sizes.values()) for p in (before, after))
        parts["scaffold"] = part._replace(
            arrays=part.arrays | {"control": part.arrays["control"] * (old / new)}
        )
    return replace(state, parts=parts)
