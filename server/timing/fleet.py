"""What a round is like on each user's modelled device. It all follows from the seed."""

import math
from dataclasses import dataclass, replace

from common.config import Config, Device
from common.protocol.counting import steps_within
from common.protocol.messages import Throttle
from common.seeding import stream
from server.timing.jobs import Job
from server.timing.trips import DROPPED_OUT, Trip


@dataclass(frozen=True)
class Fleet:
    config: Config
    devices: dict[str, Device]
    """By user."""

    def online(self, users: list[str], number: int) -> list[str]:
        """Never nobody: the server would wait for the first to come."""
        draws = stream(self.config.seed, "availability", number).random(len(users))
        waits = draws / [self.devices[user].availability for user in users]
        present = [user for user, wait in zip(users, waits, strict=True) if wait < 1]
        return present or [users[waits.argmin()]]

    def trip(self, job: Job) -> tuple[Trip, Throttle]:
        """How the job goes, and the throttle under which a real node would go the same way."""
        device, deadline = self.devices[job.user], self.config.stragglers.deadline
        rng = stream(self.config.seed, "device", job.round, job.user)
        rate = device.step_rate * math.exp(device.jitter * rng.standard_normal())
        drops_out = rng.random() < device.dropout
        seconds = min(job.steps_planned / rate, deadline or math.inf)
        seconds *= rng.random() if drops_out else 1
        steps = min(job.steps_planned, steps_within(seconds, rate))
        trip = Trip(job, steps, round(seconds, 6), failure=DROPPED_OUT if drops_out else None)
        return self.with_transfer(trip), self._throttle(job, rate)

    def with_transfer(self, trip: Trip) -> Trip:
        """Work that will not count is not uploaded."""
        link = self._throttle(trip.job, self.devices[trip.job.user].step_rate)
        return replace(trip, transfer_seconds=round(link.link_seconds(trip.counts(self.config)), 6))

    def _throttle(self, job: Job, rate: float) -> Throttle:
        device = self.devices[job.user]
        return Throttle(
            step_rate=rate,
            latency=device.latency,
            download=_link_seconds(job.bytes_down, device.down_mbps),
            upload=_link_seconds(job.bytes_up, device.up_mbps),
        )


def _link_seconds(size: int, mbps: float | None) -> float:
    return 8 * size / (1e6 * mbps) if mbps else 0.0
