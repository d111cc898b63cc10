"""The interface of a planner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedpace.common.parts import Part
from fedpace.common.plugins import PluginType


@dataclass(frozen=True)
class PlannedTrip:
    """A trip that is about to start, as it has been planned so far. It cannot be changed."""

    user: str
    """The user's id."""
    node: str
    """The name of the node that serves the user."""
    samples: int
    """The number of the user's training samples."""
    steps: int
    """The steps that it is to take."""
    deadline: float | None
    """The seconds for which it may train, or None for no limit."""
    width: float
    """The width of its model."""
    rng: np.random.Generator
    """Random numbers that follow from the seed, the round and the user."""


class FinishedTrip(NamedTuple):
    """How a trip went."""

    user: str
    """The user's id."""
    node: str
    """The name of the node that served the user."""
    status: str
    """Its status, as in the ledger."""
    steps_planned: int
    """The steps that it was to take."""
    steps_done: int
    """The steps that it took."""
    seconds: float | None
    """The time of its training. It is None if no reply came, or if the run has no clock."""
    transfer_seconds: float | None
    """The time that its messages took, if that is known."""
    deadline: float | None
    """Its deadline, if it had one."""
    width: float
    """The width of its model."""
    loss: float | None
    """Its mean training loss. It is None unless its update was accepted, and under secure
    aggregation."""


class Planner(Part):
    """A way to fit each trip's work to its user and device.

    Override any of the hooks. For each trip, `steps`, `deadline` and `width` are called in that
    order. The ledger records their results, so a replay does not call them. A run resumes exactly
    if all that a planner remembers is in `state`."""

    options: Mapping[str, Any]
    """The numbers and texts under train.planner_options."""
    state: dict[str, Any]
    """What the planner remembers, as NumPy arrays and numbers."""
    round: int
    """The round, counting from 1."""
    widths: list[float]
    """The values of submodel.widths, from which `width` may choose."""

    def steps(self, trip: PlannedTrip) -> int:
        """Return the steps that the user is to take."""
        return trip.steps

    def deadline(self, trip: PlannedTrip) -> float | None:
        """Return the seconds for which the user may train, or `math.inf`. It needs
        stragglers.deadline, which gives `trip.deadline`."""
        return trip.deadline

    def width(self, trip: PlannedTrip) -> float:
        """Return the width of the user's model: `trip.width`, or one of `widths`."""
        return trip.width

    def observe(self, trips: list[FinishedTrip]) -> None:
        """Receive the trips that have ended in this round."""

    def channels(
        self, size: int, count: int, round: int, rng: np.random.Generator
    ) -> Sequence[int] | np.ndarray[Any, Any]:
        """Return which `count` of a layer's `size` channels a trip of that round keeps, under
        submodel.rule=planner. A replay calls it too, so it can use only its arguments and
        `options`."""
        return range(count)


CUSTOM_PLANNER = PluginType(
    "planner",
    Planner,
    ("steps", "deadline", "width", "observe", "channels"),
    "train.planner_options",
)
