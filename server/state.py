"""Ending a run early, by its validation score or its budget of time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config.sections import Stop
from fedpace.common.model.weights import Weights
from fedpace.common.tasks.metrics import Metric

Reason = Literal["target", "converged", "time"]


class EarlyStoppingState(NamedTuple):
    best: float | None = None
    stale: int = 0
    """Evaluations since one beat the best by more than the tolerance."""
    stopped: Reason | None = None

    def after(self, score: float | None, stop: Stop, metric: Metric) -> "EarlyStoppingState":
        if score is None or not stop.early or self.stopped == "time":
            return self
        improved = (
            self.best is None or metric.merit(score) > metric.merit(self.best) + stop.tolerance
        )
        best, stale = (score, 0) if improved else (self.best, self.stale + 1)
        if stop.target and metric.reaches(score, stop.target):
            return EarlyStoppingState(best, stale, "target")
        return EarlyStoppingState(best, stale, "converged" if stale == stop.patience else None)


class PartState(NamedTuple):
    """What one part of the algorithm remembers."""

    arrays: dict[str, NDArray[Any]]
    user_rounds: dict[str, int]
    """When each user's array on disk was last written."""

    @classmethod
    def of(cls, state: Mapping[Any, Any], user_rounds: Mapping[str, int]) -> "PartState":
        return cls({str(key): np.array(value) for key, value in state.items()}, dict(user_rounds))

    def thawed(self) -> dict[str, Any]:
        return {key: v.copy() if v.ndim else v.item() for key, v in self.arrays.items()}

    def unfit(self) -> list[str]:
        """The keys whose values a checkpoint cannot hold."""
        return [key for key, array in self.arrays.items() if array.dtype.kind not in "biuf"]


class Seen(NamedTuple):
    """What the server knows of a user from its trips."""

    round: int
    """Of the last one, as are `status` and `seconds`."""
    trips: int
    """How often it has been asked."""
    status: str
    """As in the ledger."""
    seconds: float | None
    """Until its reply came, or the server gave up on it. None where times mean nothing."""
    samples: int = 0
    """That it trained on in its last work that counted, of which the losses are too."""
    loss: float | None = None
    """Its mean during the steps."""
    loss_rms: float | None = None
    """The root mean square of its samples' losses, if the selector `wants_loss_rms`."""


class PendingTrip(NamedTuple):
    """A trip that is under way while the server steps."""

    due: float
    """When it ends, as far as that is known. In a replay, its row of the ledger."""
    user: str
    round: int
    """It starts from the model that this round began with."""
    repeat: int
    start: float
    counts: bool
    """Unless its node fails or it grows too stale."""
    mu: float
    bytes_down: int

    @property
    def key(self) -> tuple[int, str, int]:
        return self.round, self.user, self.repeat


@dataclass(frozen=True)
class ServerState:
    """A checkpoint is exactly this."""

    round: int
    """The last one played."""
    weights: Weights
    """Without the frozen ones."""
    parts: dict[str, PartState] = field(default_factory=dict)
    """The algorithm's, the selector's, and the shelves of arrays on disk."""
    watch: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    faulty_rounds: int = 0
    """In a row, those in which replies were faulty and none was usable."""
    ledger_rows: int = 0
    """In all rounds so far, by which a ledger that has lost some is noticed."""
    clock: float = 0
    """The fleet's time so far."""
    flights: tuple[PendingTrip, ...] = ()
    seen: dict[str, Seen] = field(default_factory=dict)
    """Only for a selector that goes by it."""
