"""All that changes from round to round. Random streams follow from the round's number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config.sections import Stop
from fedpace.common.errors import RunError
from fedpace.common.model.weights import Weights
from fedpace.common.tasks.metrics import Metric

Reason = Literal["target", "converged", "time"]


class EarlyStoppingState(NamedTuple):
    """The best validation score so far, and why the run has stopped early, if it has."""

    best: float | None = None
    stale: int = 0
    """Evaluations since one beat the best by more than the tolerance."""
    stopped: Reason | None = None

    def after(self, score: float | None, stop: Stop, metric: Metric) -> "EarlyStoppingState":
        """Return the state after an evaluation with that score."""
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
    """What one part remembers between rounds."""

    arrays: dict[str, NDArray[Any]]
    user_rounds: dict[str, int]
    """The round in which each user's array on disk was last written."""

    @classmethod
    def of(cls, state: Mapping[Any, Any], user_rounds: Mapping[str, int]) -> "PartState":
        """Return a copy of a part's `state`."""
        return cls({str(key): np.array(value) for key, value in state.items()}, dict(user_rounds))

    def as_dict(self) -> dict[str, Any]:
        """Return a copy for a part to change, with plain numbers for scalars."""
        return {key: v.copy() if v.ndim else v.item() for key, v in self.arrays.items()}

    def check(self, owner: str) -> None:
        """Refuse values that a checkpoint cannot hold."""
        for key, array in self.arrays.items():
            if array.dtype.kind not in "biuf":
                raise RunError(f"{owner}: state[{key!r}] is no array or number. Store only those.")

    def equals(self, other: "PartState") -> bool:
        """Return whether both hold the same bytes."""
        return (self.user_rounds, self.arrays.keys()) == (
            other.user_rounds,
            other.arrays.keys(),
        ) and all(
            array.tobytes() == other.arrays[key].tobytes() for key, array in self.arrays.items()
        )


class Seen(NamedTuple):
    """What the server knows of a user from its earlier trips."""

    round: int
    """The round in which its last trip ended."""
    trips: int
    """How often it has been asked to train."""
    status: str
    """The last trip's status, as in the ledger."""
    seconds: float | None
    """The time until its last reply came or the server gave up. It is None without a clock."""
    samples: int = 0
    """The samples that it trained on in its last accepted trip, which the losses are also from."""
    loss: float | None = None
    """Its mean loss during those steps. It is None under secure aggregation."""
    loss_rms: float | None = None
    """The root mean square of its samples' losses, if the selector `wants_loss_rms`."""


class PendingTrip(NamedTuple):
    """An asynchronous trip that is under way while the server steps. Checkpoints store the fields
    in this order."""

    due: float
    """When it ends, as far as that is known. In a replay, it is the index of its ledger row."""
    user: str
    round: int
    """The round whose model it starts from."""
    repeat: int
    start: float
    accepted: bool
    """Whether it will be accepted, unless its node fails or it grows too stale."""
    mu: float
    bytes_down: int
    steps: int | None = None
    """Its planned steps. Without them, as before format 5, the config gives its whole plan."""
    deadline: float | None = None
    width: float = 1

    @property
    def key(self) -> tuple[int, str, int]:
        """What identifies the trip in the ledger."""
        return self.round, self.user, self.repeat


@dataclass(frozen=True)
class ServerState:
    """The server between two rounds. A checkpoint is exactly this."""

    round: int
    """The last round that was run."""
    weights: Weights
    """The global model, without its frozen weights."""
    parts: dict[str, PartState] = field(default_factory=dict)
    """The state of the algorithm's parts and the selector, and the versions of arrays on disk."""
    stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    faulty_rounds: int = 0
    """The latest rounds in a row in which replies were faulty and none was accepted."""
    ledger_rows: int = 0
    """The rows of all rounds so far, by which a ledger that has lost some is noticed."""
    clock: float = 0
    """The fleet's time so far."""
    pending: tuple[PendingTrip, ...] = ()
    seen: dict[str, Seen] = field(default_factory=dict)
    """Users' histories, which are kept only for a selector that reads them."""
    node_states: dict[str, int] = field(default_factory=dict)
    """The version of each user's state that a real node keeps."""
