"""Checking that nothing in a user's algorithm, selector or objective is passed over."""

from collections.abc import Iterator

from common.objective import OWN_OBJECTIVE
from server.algorithms.chain import OWN_PART
from server.algorithms.part import OWN_ALGORITHM, AlgorithmPart
from server.federation import Federation
from server.selection.interface import OWN_SELECTOR


def check_own_parts(
    federation: Federation, parts: dict[str, AlgorithmPart], has_begun: bool = False
) -> Iterator[str]:
    """Gives warnings."""
    config = federation.config
    algorithm, selection, train = config.algorithm, config.selection, config.train
    if algorithm.is_own:
        part = parts[OWN_PART]
        yield from OWN_ALGORITHM.check_use(part, algorithm.name, algorithm.options, has_begun)
    if selection.is_own and not federation.replayed:
        selector = federation.selector
        yield from OWN_SELECTOR.check_use(selector, selection.name, selection.options, has_begun)
    if train.objective and (objective := federation.population.model.objective):
        yield from OWN_OBJECTIVE.check_use(objective, train.objective, train.options, has_begun)
