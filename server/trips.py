"""A trip: one user's work from the server and back, as it is planned and as it turns out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fedpace.common.config import Config
from fedpace.common.model.submodel import Slice
from fedpace.common.model.weights import DeviceUpdate, Weights
from fedpace.common.protocol.messages import ClientState
from fedpace.common.protocol.secure import FixedPoint, Masks
from fedpace.common.protocol.training import (
    DpSgd,
    Fault,
    Throttle,
    TrainResult,
    steps_per_epoch,
    weight_of,
)
from fedpace.common.seeding import stream
from fedpace.server.algorithms.base import Work
from fedpace.server.storage.arrays import SpillBuffer
from fedpace.server.storage.tables import KEPT, LedgerRow, Status


@dataclass(frozen=True)
class TripPlan:
    """What the server asks of one user. The config, timing and aggregator each add to it."""

    round: int
    user: str
    samples: int
    batch_size: int
    steps_planned: int
    weighting: str = "samples"
    keeps_partial: bool = False
    deadline: float | None = None
    bytes_down: int = 0
    bytes_up: int = 0
    start: float = 0
    """When it starts, by the fleet's clock."""
    repeat: int = 0
    """How many trips the user has already started in this round."""
    step_limit: int | None = None
    """The fewer steps that a drawn straggler gets."""
    node_deadline: float | None = None
    """The deadline again, if the node is to keep it by its own clock."""
    throttle: Throttle | None = None
    fixed_point: FixedPoint | None = None
    masks: Masks | None = None
    dp_sgd: DpSgd | None = None
    width: float = 1
    cost: float = 1
    """The time of one of its steps, as a share of the full model's."""
    fault: Fault | None = None

    @property
    def key(self) -> tuple[int, str, int]:
        """What identifies the trip in the ledger."""
        return self.round, self.user, self.repeat

    @property
    def steps_allowed(self) -> int:
        """The steps that the user takes if no clock stops it."""
        return self.steps_planned if self.step_limit is None else self.step_limit

    def stream(self, seed: int, purpose: str) -> np.random.Generator:
        """Return this trip's random stream for a purpose."""
        return stream(seed, purpose, *self.key)

    def weight(self, steps: int) -> int:
        """Return the user's weight in the mean after so many steps."""
        return weight_of(self.weighting, steps, self.samples, self.batch_size)


@dataclass(frozen=True)
class Update:
    """What a user sent back, decoded and checked."""

    work: Work
    arrays: Weights | DeviceUpdate
    start: Weights
    """The model that the user was given."""
    client_state: ClientState = field(default_factory=dict)
    coverage: Slice | None = None
    """The weights that the user trained, if not all. The arrays have no meaning elsewhere."""

    @property
    def on_host(self) -> Weights:
        """The arrays, fetched from the device if they are there."""
        return self.arrays.fetch() if isinstance(self.arrays, DeviceUpdate) else self.arrays

    def spill(self, buffer: SpillBuffer) -> Callable[[], "Update"]:
        """Let go of the arrays until the returned function is called, which may be only once."""
        on_host = [] if isinstance(self.arrays, DeviceUpdate) else self.arrays
        names, spilled = (
            list(self.client_state),
            buffer.put([*self.client_state.values(), *on_host]),
        )
        bare = replace(self, arrays=[] if on_host else self.arrays, client_state={})

        def restore() -> Update:
            arrays = spilled.take()
            state = dict(zip(names, arrays, strict=False))
            return replace(bare, arrays=arrays[len(names) :] or bare.arrays, client_state=state)

        return restore


class Failure(NamedTuple):
    """Why an update is not accepted, however many steps the user took."""

    status: Status
    note: str


# A replay recognises these notes in the ledger, so they are a stored format.
SURPLUS = Failure("late", "enough had replied")
DROPPED_OUT = Failure("lost", "the device dropped out")
LEFT = Failure("lost", "the device left")
TOO_STALE = Failure("late", "staler than the cap")
OUT_OF_TIME = Failure("late", "the time was up")


@dataclass(frozen=True)
class TripResult:
    """How a trip went, or how it is expected to go before it is sent."""

    plan: TripPlan
    steps: int
    seconds: float | None = None
    """The time of training."""
    transfer_seconds: float | None = None
    failure: Failure | None = None
    node: str | None = None
    """The node's name, if it is not the one that serves the user in this run."""
    report: TrainResult | None = None
    update: Update | None = None
    is_fault: bool = False
    """Whether the node answered with an error or with an invalid update."""
    start_seconds: float | None = None

    @property
    def status(self) -> Status:
        """The trip's status in the ledger."""
        if self.failure:
            return self.failure.status
        if self.steps == self.plan.steps_planned:
            return "complete"
        return "partial" if self.steps and self.plan.keeps_partial else "dropped"

    @property
    def accepted(self) -> bool:
        """Whether its update is aggregated."""
        return self.status in KEPT

    @property
    def weight(self) -> int:
        """Its weight in the mean, which is 0 unless it is accepted."""
        return self.plan.weight(self.steps) if self.accepted else 0

    @property
    def duration(self) -> float:
        """The seconds from its start until its reply arrives."""
        return (self.seconds or 0) + (self.transfer_seconds or 0)

    @property
    def wait(self) -> float:
        """The seconds that the server waits for it. A device that vanishes does not say so."""
        is_missing = self.seconds is None or self.status == "lost"
        return self.plan.deadline if is_missing and self.plan.deadline else self.duration

    def failed(self, failure: Failure) -> Self:
        """Return the trip as one that never reached the server, so that nothing is known of it."""
        return replace(self, steps=0, seconds=None, transfer_seconds=None, failure=failure)


def plan_trips(
    config: Config, round_number: int, users: list[str], sizes: Mapping[str, int]
) -> list[TripPlan]:
    """Return the work that the config plans, in summing order: largest user first, then by id."""
    train, algorithm, plans = config.train, config.algorithm, []
    rules = algorithm.weighting, algorithm.partial_work == "keep", config.stragglers.fixed_deadline
    for user in sorted(users, key=lambda user: (-sizes[user], user)):
        samples = sizes[user]
        batch_size = samples if train.batch_size == "full" else min(train.batch_size, samples)
        steps = train.steps or steps_per_epoch(samples, batch_size) * (train.epochs or 1)
        plans.append(TripPlan(round_number, user, samples, batch_size, steps, *rules))
    return plans


def cut_surplus(trips: Sequence[TripResult], wanted: int) -> list[TripResult]:
    """Mark as late the acceptable trips that are known to arrive after the first `wanted`."""
    timed = [i for i, trip in enumerate(trips) if trip.accepted and trip.seconds is not None]
    late = set(sorted(timed, key=lambda index: trips[index].duration)[wanted:])
    return [replace(trip, failure=SURPLUS) if i in late else trip for i, trip in enumerate(trips)]


def traffic(plans: Iterable[TripPlan], ends: Iterable[TripResult | LedgerRow]) -> tuple[int, int]:
    """Return the bytes down to the users who were reached, and up from those who were read."""
    down = up = 0
    for plan, end in zip(plans, ends, strict=True):
        down += plan.bytes_down * (end.status != "lost" or end.seconds is not None)
        up += plan.bytes_up * (end.status in (*KEPT, "rejected"))
    return down, up
