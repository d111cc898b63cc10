"""The interface of a selector, which chooses the users who train."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from fedpace.common.config import Config
from fedpace.common.parts import Need, Part
from fedpace.common.plugins import PluginType
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import Seen


class Selector(Part):
    """A way to choose the users who train.

    Override `select`. It is given only what a real server would know by then. A run resumes exactly
    if all that it remembers is in `state`, and it draws only from `rng`."""

    needs: Set[Need] = frozenset({Need.INDIVIDUAL_LOSSES})
    """Set it to `set()` if the selector reads no loss. It then works with secure aggregation."""
    wants_loss_rms = False
    """Whether users work out `Seen.loss_rms`, which takes an extra pass over their data."""

    sizes: Mapping[str, int]
    """The number of training samples of every user who can be drawn."""
    seen: Mapping[str, Seen]
    """The history of each user who has been asked before."""
    state: dict[str, Any]
    """What the selector remembers, as NumPy arrays and numbers."""
    options: Mapping[str, Any]
    """The numbers and texts under selection.options."""
    round: int
    """The round, counting from 1."""
    clock: float | None
    """The fleet's seconds so far, or None if the run has no clock."""
    rng: np.random.Generator
    """Random numbers that follow from the seed."""
    turn: int
    """The earlier calls of `select` in this round. An asynchronous round has many."""
    _probe: Callable[[list[str], int | None], dict[str, float]]

    def select(self, candidates: list[str], count: int) -> list[str]:
        """Return from 1 to `count` of the candidates, who are the users available now, sorted."""
        raise NotImplementedError

    def losses(self, users: Iterable[str], samples: int | None = None) -> dict[str, float]:
        """Ask candidates for the global model's loss on their training data, or on that many
        samples of it. The clock and the bytes are charged. A user who gives no answer is left
        out."""
        return self._probe(list(dict.fromkeys(users)), samples)


class PoolSelector(Selector):
    """A built-in selector, which can choose without a list of all the candidates."""

    reads_history = True
    """Whether the server keeps `seen` and `state` for it."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def select_from(self, pool: CandidatePool, count: int) -> list[str]:
        """Return `count` users of the pool, or fewer."""
        return self.select(pool.listed, count)


CUSTOM_SELECTOR = PluginType("selector", Selector, ("select",), "selection.options")
