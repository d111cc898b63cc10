"""All that changes from round to round. Random streams follow from the round's number."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from common.model.weights import Weights
from server.stopping import Watch


class PartState(NamedTuple):
    """What one part of the algorithm remembers."""

    arrays: dict[str, NDArray[Any]]
    user_rounds: dict[str, int]
    """When each user's array on disk was last written."""


@dataclass(frozen=True)
class ServerState:
    """A checkpoint is exactly this."""

    round: int
    """The last one played."""
    weights: Weights
    """Without the frozen ones."""
    parts: dict[str, PartState] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)
    faulty_rounds: int = 0
    """In a row, those in which replies were faulty and none was usable."""
    ledger_rows: int = 0
    """In all rounds so far, by which a ledger that has lost some is noticed."""
