"""How far users' gradients lie from the global one: Li et al. 2020, arXiv:1812.06127."""

import numpy as np

from fedpace.common.model.weights import Vector, Weights, layout
from fedpace.common.protocol.evaluation import GradientRequest
from fedpace.common.protocol.messages import Request, Response
from fedpace.server.algorithms.aggregates import Mean
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest

# Gradients in memory at once.
WAVE = 16


def dissimilarity(federation: Federation, weights: Weights, roster: NodeRegistry) -> float | None:
    """The unweighted mean of |g_k - g|^2, where g is the size-weighted mean of users' full
    gradients g_k. None unless every user answers."""
    everyone, sizes = federation.population.trainable, federation.population.sizes
    if any(roster.absence(federation.population.slot_of[user]) for user in everyone):
        return None
    weighted, plain, squares = Mean(), Mean(), 0.0
    for start in range(0, len(everyone), WAVE):
        users = everyone[start : start + WAVE]
        gradients = _gradients(federation, weights, roster, users)
        if len(gradients) < len(users):
            return None
        for user in users:
            weighted.add([gradients[user]], sizes[user])
            plain.add([gradients[user]], 1)
            squares += np.square(gradients[user], dtype=np.float64).sum()
    (overall,), (mean,) = weighted.result(), plain.result()
    return max(0.0, float(squares / len(everyone) + (overall * (overall - 2 * mean)).sum()))


def _gradients(
    federation: Federation, weights: Weights, roster: NodeRegistry, users: list[str]
) -> dict[str, Vector]:
    config, population, requests = federation.config, federation.population, []
    for user in users:
        task = GradientRequest(
            model=population.use,
            seed=config.seed,
            users=[user],
            validation=config.eval.validation,
            class_weights=population.class_weights,
        )
        requests.append(NodeRequest(population.slot_of[user], Request(task, weights)))
    expected = [((population.model.trainable.size,), np.dtype(np.float32).str)]
    return {
        users[position]: body.arrays[0]
        for position, body, _ in roster.exchange(requests, config.nodes.timeout)
        if isinstance(body, Response) and layout(body.arrays) == expected
    }
