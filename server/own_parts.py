"""Checking that nothing in a user's algorithm, selector or objective is passed over."""

from collections.abc import Iterator

from fedpace.common.objective import CUSTOM_OBJECTIVE
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM, AlgorithmPart
from fedpace.server.algorithms.pipeline import OWN_PART
from fedpace.server.federation import Federation
from fedpace.server.selection.base import CUSTOM_SELECTOR


def check_own_parts(
    federation: Federation, parts: dict[str, AlgorithmPart], has_begun: bool = False
) -> Iterator[str]:
    """Gives warnings."""
    config = federation.config
    algorithm, selection, train = config.algorithm, config.selection, config.train
    if algorithm.is_custom:
        part = parts[OWN_PART]
        yield from CUSTOM_ALGORITHM.check_use(part, algorithm.name, algorithm.options, has_begun)
    if selection.is_custom and not federation.replayed:
        selector = federation.selector
        yield from CUSTOM_SELECTOR.check_use(selector, selection.name, selection.options, has_begun)
    if train.objective and (objective := federation.population.model.objective):
        yield from CUSTOM_OBJECTIVE.check_use(objective, train.objective, train.options, has_begun)
