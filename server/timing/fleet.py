"""What a round is like on each user's modelled device. It all follows from the seed."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config, Device
from fedpace.common.data.user_lists import Mask
from fedpace.common.protocol.training import Throttle, steps_within
from fedpace.server.population import ByUser
from fedpace.server.timing.availability import Availability
from fedpace.server.timing.base import DROPPED_OUT, LEFT, TripPlan, TripResult, arrival
from fedpace.server.timing.device_owners import slow_rate
from fedpace.server.timing.presence import AvailabilityMask

# A batch without its gradient takes this much less time than a step, as FedScale has it.
FORWARD_SPEEDUP = 3


@dataclass(frozen=True, eq=False)
class FleetModel:
    config: Config
    devices: ByUser[Device]
    trains: Mask
    trace: Availability | None

    @cached_property
    def slow_rate(self) -> float:
        return slow_rate(self.devices)

    def is_slow(self, user: str) -> bool:
        return self.devices[user].step_rate <= self.slow_rate

    @cached_property
    def has_hosts(self) -> bool:
        return any(self.devices.choices[number].host for number in np.unique(self.devices.numbers))

    def presence(self, number: int, clock: float) -> AvailabilityMask | None:
        """None if everybody is always there."""
        if not (self.trace or self._leaves_to_chance):
            return None
        return AvailabilityMask(self.config.seed, number, clock, self._chances, self.trace)

    def trips(self, jobs: list[TripPlan], polls: bool = False) -> list[TripResult]:
        """Of jobs that set out together."""
        return self._as_they_go([self.trip(job, polls)[0] for job in jobs])

    def retimed(self, trips: list[TripResult]) -> list[TripResult]:
        """The same work, with the jobs' bytes. Who left stays gone."""
        fixed = [trip.seconds is None or trip.failure == LEFT for trip in trips]
        pairs = list(zip(trips, fixed, strict=True))
        fresh = self._as_they_go([t if kept else self._with_transfer(t) for t, kept in pairs])
        return [trip if kept else new for (trip, kept), new in zip(pairs, fresh, strict=True)]

    def trip(self, job: TripPlan, polls: bool = False) -> tuple[TripResult, Throttle]:
        """How the job goes alone, and the throttle under which a real node would go the same
        way."""
        device, deadline = self.devices[job.user], self.config.stragglers.deadline
        rng = job.stream(self.config.seed, "polled device" if polls else "device")
        rate = device.step_rate * math.exp(device.jitter * rng.standard_normal())
        rate *= FORWARD_SPEEDUP if polls else 1 / self.config.algorithm.passes
        drops_out = rng.random() < device.dropout
        seconds = min(job.steps_planned / rate, deadline or math.inf)
        seconds *= rng.random() if drops_out else 1
        steps = min(job.steps_planned, steps_within(seconds, rate))
        trip = TripResult(job, steps, round(seconds, 6), failure=DROPPED_OUT if drops_out else None)
        return self._with_transfer(trip), self._throttle(job, rate)

    def link_seconds(self, user: str, down: int, up: int) -> float:
        """Of a trip that takes no work."""
        return self._throttle(TripPlan(0, user, 0, 0, 0, down, up), 1).link_seconds(True)

    @cached_property
    def _chances(self) -> NDArray[np.float64]:
        chances = np.array([device.availability for device in self.devices.choices])
        return chances[self.devices.numbers[self.trains]]

    @cached_property
    def _leaves_to_chance(self) -> bool:
        return bool((self._chances < 1).any())

    def _as_they_go(self, alone: list[TripResult]) -> list[TripResult]:
        """The users of one host take turns, and a device may leave before it is done."""
        busy, found = defaultdict[str, float](float), []
        for trip in alone:
            host = self.devices[trip.job.user].host
            wait = busy[host] if host else 0
            queued = replace(trip, transfer_seconds=round((trip.transfer_seconds or 0) + wait, 6))
            found.append(self._unless_gone(queued, wait))
            if host:
                busy[host] = max(wait, arrival(found[-1]))
        return found

    def _unless_gone(self, trip: TripResult, wait: float) -> TripResult:
        stays = self.trace.stays(trip.job.user, trip.job.start) if self.trace else math.inf
        if round(arrival(trip), 6) <= stays:
            return trip
        link, whole = self._throttle(trip.job, 1), trip.seconds or 0
        seconds = round(min(whole, max(0, stays - wait - link.latency - link.download)), 6)
        steps = steps_within(seconds, trip.steps / whole) if whole else 0
        return TripResult(trip.job, steps, seconds, round(stays - seconds, 6), LEFT)

    def _with_transfer(self, trip: TripResult) -> TripResult:
        """Work that will not count is not uploaded."""
        link = self._throttle(trip.job, self.devices[trip.job.user].step_rate)
        return replace(trip, transfer_seconds=round(link.link_seconds(trip.counts(self.config)), 6))

    def _throttle(self, job: TripPlan, rate: float) -> Throttle:
        device = self.devices[job.user]
        return Throttle(
            step_rate=rate,
            latency=device.latency,
            download=_link_seconds(job.bytes_down, device.down_mbps),
            upload=_link_seconds(job.bytes_up, device.up_mbps),
        )


def _link_seconds(size: int, mbps: float | None) -> float:
    return 8 * size / (1e6 * mbps) if mbps else 0.0
