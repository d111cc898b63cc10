"""The work that the config plans for each user of a round."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from fedpace.common.config import Config
from fedpace.common.protocol.training import Throttle, TrainResult, steps_per_epoch, weight_of
from fedpace.common.seeding import stream
from fedpace.server.storage.tables import KEPT, LedgerRow, Status


@dataclass(frozen=True)
class TripPlan:
    round: int
    user: str
    samples: int
    batch_size: int
    steps_planned: int
    bytes_down: int = 0
    bytes_up: int = 0
    start: float = 0
    """By the fleet's clock."""
    repeat: int = 0

    def stream(self, seed: int, purpose: str) -> np.random.Generator:
        return stream(seed, purpose, self.round, self.user, self.repeat)

    def weight(self, weighting: str, steps_done: int) -> int:
        return weight_of(weighting, steps_done, self.samples, self.batch_size)


def plan_jobs(
    config: Config, number: int, cohort: list[str], sizes: Mapping[str, int]
) -> list[TripPlan]:
    """In summing order: largest first, then by id."""
    train, jobs = config.train, []
    for user in sorted(cohort, key=lambda user: (-sizes[user], user)):
        samples = sizes[user]
        batch_size = samples if train.batch_size == "full" else min(train.batch_size, samples)
        steps = train.steps or steps_per_epoch(samples, batch_size) * (train.epochs or 1)
        jobs.append(TripPlan(number, user, samples, batch_size, steps))
    return jobs


def traffic(jobs: Iterable[TripPlan], ledger: Iterable[LedgerRow]) -> tuple[int, int]:
    """The bytes down to the users who were reached, and up from those whose arrays were read."""
    down = up = 0
    for job, row in zip(jobs, ledger, strict=True):
        down += job.bytes_down * (row.status != "lost" or row.seconds is not None)
        up += job.bytes_up * (row.status in (*KEPT, "rejected"))
    return down, up


class Failure(NamedTuple):
    """Why work does not count, however much of it was done."""

    status: Status
    note: str


SURPLUS = Failure("late", "enough had replied")
DROPPED_OUT = Failure("lost", "the device dropped out")
LEFT = Failure("lost", "the device left")
TOO_STALE = Failure("late", "staler than the cap")
OUT_OF_TIME = Failure("late", "the time was up")


@dataclass(frozen=True)
class TripResult:
    """One user's round, from the server and back, as it is expected to go or as it went."""

    job: TripPlan
    steps: int
    seconds: float | None = None
    """Of training."""
    transfer_seconds: float | None = None
    failure: Failure | None = None
    node: str | None = None
    """Only where it was not the node that serves the user in this run."""

    def status(self, config: Config) -> Status:
        if self.failure:
            return self.failure.status
        if self.steps == self.job.steps_planned:
            return "complete"
        return "partial" if self.steps and config.algorithm.partial_work == "keep" else "dropped"

    def counts(self, config: Config) -> bool:
        return self.status(config) in KEPT

    def failed(self, failure: Failure) -> Self:
        """Of work that never reached us, nothing is known."""
        return replace(self, steps=0, seconds=None, transfer_seconds=None, failure=failure)


def cut_surplus(config: Config, trips: Sequence[TripResult], places: int) -> list[TripResult]:
    """Of the usable trips whose time is known, those after the first `places` are late."""
    timed = [i for i, trip in enumerate(trips) if trip.counts(config) and trip.seconds is not None]
    late = set(sorted(timed, key=lambda index: arrival(trips[index]))[places:])
    return [replace(trip, failure=SURPLUS) if i in late else trip for i, trip in enumerate(trips)]


def last_awaited_arrival(config: Config, ledger: list[LedgerRow]) -> float:
    """Devices work side by side, so that is how long a round lasts."""
    kept = [row for row in ledger if row.status in KEPT]
    enough = config.fleet.over_selection and len(kept) >= config.train.clients_per_round
    return round(max(awaited(config, row) for row in (kept if enough else ledger)), 6)


def awaited(config: Config, trip: TripResult | LedgerRow) -> float:
    """How long the server waits for it. A device that vanishes does not say so."""
    status = trip.status(config) if isinstance(trip, TripResult) else trip.status
    missing, deadline = trip.seconds is None or status == "lost", config.stragglers.deadline
    return deadline if missing and deadline else arrival(trip)


def arrival(trip: TripResult | LedgerRow) -> float:
    return (trip.seconds or 0) + (trip.transfer_seconds or 0)


class Allotment(NamedTuple):
    expected: TripResult
    """Final unless it counts, since no other work is sent out."""
    deadline: float | None = None
    """For the node to keep by its own clock, so that it may do fewer steps than expected."""
    throttle: Throttle | None = None


class Timing(Protocol):
    def allot(self, jobs: list[TripPlan]) -> list[Allotment]:
        """For each of a round's jobs, before any is sent."""

    def observe(
        self, expected: TripResult, result: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        """How a trip went, given the node's reply and how long that took to come."""

    def round_seconds(self, ledger: list[LedgerRow]) -> float | None:
        """What the round takes the devices, if its times mean anything."""
