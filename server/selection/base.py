"""What a way to choose users may do, and what it is given."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fedpace.common.plugins import PluginType
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import Seen


class Selector:
    """Override `select`. It is given only what a real server would know by then.

    A run resumes exactly if all that it remembers is in `state`, and it draws only from `rng`.
    """

    wants_loss_rms = False
    """Whether users work out `Seen.loss_rms`, which takes this machine a pass over their data."""

    sizes: Mapping[str, int]
    """Training samples, for every user that can be drawn."""
    seen: Mapping[str, Seen]
    """For the users who have been asked before."""
    state: dict[str, Any]
    """NumPy arrays and numbers."""
    options: Mapping[str, Any]
    """Those under selection.options: numbers and texts."""
    round: int
    """Counting from 1."""
    clock: float | None
    """The fleet's seconds so far, where times mean anything."""
    rng: np.random.Generator
    """It follows from the seed."""
    turn: int
    """The earlier calls of `select` in this round. An asynchronous round has one for each place."""
    _poll: Callable[[list[str], int | None], dict[str, float]]

    def select(self, candidates: list[str], count: int) -> list[str]:
        """From 1 to `count` of the candidates, who are the users available now, sorted."""
        raise NotImplementedError

    def _from_crowd(self, crowd: CandidatePool, count: int) -> list[str]:
        """The built-in selectors can do without a list of all the candidates."""
        return self.select(list(crowd.listed), count)

    def losses(self, users: Iterable[str], samples: int | None = None) -> dict[str, float]:
        """Ask candidates for the global model's loss on their training data, or on that many
        samples of it. The clock and the bytes are charged. Whoever gives no answer is left out."""
        return self._poll(list(dict.fromkeys(users)), samples)


CUSTOM_SELECTOR = PluginType("selector", Selector, ("select",), "selection.options")
