"""Users' weights that still lie on the device which trained them, in the server's own process."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from common.model.weights import Weights


class Stack(Protocol):
    """The results of one call, a user in each lane."""

    finite: NDArray[np.bool_]

    def fetch(self, lane: int) -> Weights: ...

    def add_to(self, sums: list[Any], weights: dict[int, int]) -> list[Any]:
        """Add those lanes, times their weights, in order and in float64, as the server would.
        The sums may be empty, and stay on the device."""


class Resident(NamedTuple):
    stack: Stack
    lane: int

    def fetch(self) -> Weights:
        return self.stack.fetch(self.lane)
