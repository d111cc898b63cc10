"""How far users' gradients lie from the global one: Li et al. 2020, arXiv:1812.06127."""

import numpy as np
from flwr.app import ArrayRecord, Message

from common.config import Config
from common.contents import EvaluateTask
from common.messages import GRADIENT, pack, weights_in
from common.weights import Vector, layout
from server.aggregation import Mean
from server.courier import Courier
from server.roster import Roster

# Gradients in memory at once.
WAVE = 16


def dissimilarity(
    config: Config, courier: Courier, roster: Roster, arrays: ArrayRecord, size: int
) -> float | None:
    """The unweighted mean of |g_k - g|^2, where g is the size-weighted mean of users' full
    gradients g_k. None unless every user answers."""
    weighted, plain, squares = Mean(), Mean(), 0.0
    for start in range(0, len(roster.trainable), WAVE):
        users = roster.trainable[start : start + WAVE]
        gradients = _gradients(config, courier, roster, arrays, users, size)
        if len(gradients) < len(users):
            return None
        for user in users:
            weighted.add([gradients[user]], roster.sizes[user])
            plain.add([gradients[user]], 1)
            squares += np.square(gradients[user], dtype=np.float64).sum()
    (overall,), (mean,) = weighted.result(), plain.result()
    return max(0.0, float(squares / len(roster.trainable) + (overall * (overall - 2 * mean)).sum()))


def _gradients(
    config: Config,
    courier: Courier,
    roster: Roster,
    arrays: ArrayRecord,
    users: list[str],
    size: int,
) -> dict[str, Vector]:
    messages, gradients = [], {}
    for index, user in enumerate(users):
        slot = roster.slot_of[user]
        if slot.node is not None and not roster.absence(slot):
            task = EvaluateTask(
                model=roster.model,
                seed=config.seed,
                users=[user],
                validation=config.eval.validation,
            )
            messages.append(Message(pack(task, arrays), slot.node, GRADIENT, group_id=str(index)))
    for reply in courier.exchange(messages, config.nodes.timeout, roster.windows()):
        try:
            sent = [] if reply.has_error() else weights_in(reply)
        except ValueError:
            continue
        if layout(sent) == [((size,), np.dtype(np.float32).str)]:
            gradients[users[int(reply.metadata.group_id)]] = sent[0]
    return gradients
