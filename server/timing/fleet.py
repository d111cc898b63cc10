"""A modelled fleet: which device each user has, and how its trips go."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config, Device
from fedpace.common.data.user_lists import Mask, index_of
from fedpace.common.errors import InputError
from fedpace.common.protocol.training import Throttle, steps_within
from fedpace.common.seeding import stream
from fedpace.server.population import ByUser, Population
from fedpace.server.timing.availability import Availability, AvailabilityMask
from fedpace.server.trips import DROPPED_OUT, LEFT, TripPlan, TripResult

UNOWNED = -1
# A batch without its gradient takes this much less time than a step, as FedScale has it.
FORWARD_SPEEDUP = 3


@dataclass(frozen=True, eq=False)
class FleetModel:
    """Each user's device. All that happens on it follows from the seed."""

    config: Config
    devices: ByUser[Device]
    trains: Mask
    trace: Availability | None

    def __post_init__(self) -> None:
        if (least := self.config.fleet.min_step_rate) and not self._chances.any():
            raise InputError(
                f"No user who trains has a device as fast as fleet.min_step_rate = {least:g}. "
                "Lower it."
            )

    @cached_property
    def slow_rate(self) -> float:
        """The step rate up to which a device counts as slow."""
        return _slow_rate(self.devices)

    def is_slow(self, user: str) -> bool:
        """Return whether a user has a slow device."""
        return self.devices[user].step_rate <= self.slow_rate

    @cached_property
    def has_hosts(self) -> bool:
        """Whether some users take turns on a host."""
        return any(self.devices.choices[number].host for number in np.unique(self.devices.numbers))

    def available(self, round_number: int, clock: float) -> AvailabilityMask | None:
        """Return who is available then, or None if everybody always is."""
        if not (self.trace or self._has_chances):
            return None
        return AvailabilityMask(self.config.seed, round_number, clock, self._chances, self.trace)

    def trips(self, plans: list[TripPlan], is_probe: bool = False) -> list[TripResult]:
        """Return how trips that start together go."""
        return self._queued([self.trip(plan, is_probe)[0] for plan in plans])

    def retimed(self, trips: list[TripResult]) -> list[TripResult]:
        """Return the same trips with the transfer times of their plans' bytes. Who left stays
        gone."""
        fixed = [trip.seconds is None or trip.failure == LEFT for trip in trips]
        pairs = list(zip(trips, fixed, strict=True))
        fresh = self._queued([t if is_fixed else self._with_transfer(t) for t, is_fixed in pairs])
        return [
            trip if is_fixed else new for (trip, is_fixed), new in zip(pairs, fresh, strict=True)
        ]

    def trip(self, plan: TripPlan, is_probe: bool = False) -> tuple[TripResult, Throttle]:
        """Return how a trip goes alone, and the throttle under which a real node would do the
        same."""
        device, deadline = self.devices[plan.user], plan.deadline
        rng = plan.stream(self.config.seed, "polled device" if is_probe else "device")
        rate = device.step_rate * math.exp(device.jitter * rng.standard_normal())
        rate *= FORWARD_SPEEDUP if is_probe else 1 / self.config.algorithm.passes / plan.cost
        drops_out = rng.random() < device.dropout
        seconds = min(plan.steps_allowed / rate, deadline or math.inf)
        seconds *= rng.random() if drops_out else 1
        steps = min(plan.steps_allowed, steps_within(seconds, rate))
        trip = TripResult(
            plan, steps, round(seconds, 6), failure=DROPPED_OUT if drops_out else None
        )
        return self._with_transfer(trip), self._throttle(plan, rate)

    def exchange_seconds(self, sizes: dict[str, tuple[int, int]]) -> float:
        """Return the time of the slowest link, given each user's bytes down and up."""
        plans = (TripPlan(0, u, 0, 0, 0, bytes_down=d, bytes_up=up) for u, (d, up) in sizes.items())
        return max((self._throttle(plan, 1).link_seconds(True) for plan in plans), default=0)

    @cached_property
    def _chances(self) -> NDArray[np.float64]:
        least = self.config.fleet.min_step_rate or 0
        chances = np.array([d.availability * (d.step_rate >= least) for d in self.devices.choices])
        return chances[self.devices.numbers[self.trains]]

    @cached_property
    def _has_chances(self) -> bool:
        return bool((self._chances < 1).any())

    def _queued(self, alone: list[TripResult]) -> list[TripResult]:
        """Let the users of one host take turns, and devices leave before they are done."""
        busy, found = defaultdict[str, float](float), []
        for trip in alone:
            host = self.devices[trip.plan.user].host
            wait = busy[host] if host else 0
            queued = replace(trip, transfer_seconds=round((trip.transfer_seconds or 0) + wait, 6))
            found.append(self._until_it_leaves(queued, wait))
            if host:
                busy[host] = max(wait, found[-1].duration)
        return found

    def _until_it_leaves(self, trip: TripResult, wait: float) -> TripResult:
        stays = self.trace.stays(trip.plan.user, trip.plan.start) if self.trace else math.inf
        if round(trip.duration, 6) <= stays:
            return trip
        link, training = self._throttle(trip.plan, 1), trip.seconds or 0
        seconds = round(min(training, max(0, stays - wait - link.latency - link.download)), 6)
        steps = steps_within(seconds, trip.steps / training) if training else 0
        return TripResult(trip.plan, steps, seconds, round(stays - seconds, 6), LEFT)

    def _with_transfer(self, trip: TripResult) -> TripResult:
        """Add the link's time. An update that will not be accepted is not uploaded."""
        link = self._throttle(trip.plan, self.devices[trip.plan.user].step_rate)
        return replace(trip, transfer_seconds=round(link.link_seconds(trip.accepted), 6))

    def _throttle(self, plan: TripPlan, rate: float) -> Throttle:
        device = self.devices[plan.user]
        return Throttle(
            step_rate=rate,
            latency=device.latency,
            download=_link_seconds(plan.bytes_down, device.down_mbps),
            upload=_link_seconds(plan.bytes_up, device.up_mbps),
        )


def _link_seconds(size: int, mbps: float | None) -> float:
    return 8 * size / (1e6 * mbps) if mbps else 0.0


def assign_devices(devices: list[Device], population: Population, seed: int) -> ByUser[Device]:
    """Give each user its device for the whole run. Named users come first, and then devices with
    classes take the users who hold most of those."""
    users, stats = population.users, population.stats
    _check(devices, population)
    owned = np.full(len(users), UNOWNED)
    for number, device in enumerate(devices):
        if device.user:
            owned[index_of(users, device.user)] = number
    rng, left = stream(seed, "devices"), np.flatnonzero(owned == UNOWNED)
    left = left[rng.permutation(len(left))]
    shared = [number for number, device in enumerate(devices) if not device.user]
    if len(left) and not shared:
        raise InputError(
            f"The fleet has no device for the user {users[left.min()]!r}. Add a row with no user."
        )
    shares = [devices[number].share for number in shared]
    quotas = dict(zip(shared, _quotas(shares, len(left), rng), strict=True))
    tied = [number for number in shared if devices[number].classes]
    for number, samples in zip(tied, stats.grouped.T, strict=True):
        affinity = samples[left] / np.maximum(1, stats.sizes[left, 0])
        best = np.argsort(-affinity, kind="stable")[: quotas.pop(number)]
        owned[left[best]], left = number, np.delete(left, best)
    owned[left] = np.repeat(list(quotas), list(quotas.values()))
    return ByUser(users, devices, owned)


def _slow_rate(owned: ByUser[Device]) -> float:
    """Return the rate of the slowest quarter, with any ties but without the quickest devices."""
    rates = np.sort(np.array([device.step_rate for device in owned.choices])[owned.numbers])
    quarter = rates[: (len(rates) + 3) // 4]
    return float(quarter[quarter < rates[-1]].max(initial=0))


def _check(devices: list[Device], population: Population) -> None:
    named = (device.user for device in devices if device.user)
    if unknown := sorted(user for user in named if user not in population.shard_of):
        raise InputError(
            f"The fleet names the user {unknown[0]!r}, who is not in the data. Correct or remove "
            "its row."
        )
    schema = population.schema
    for device in devices:
        if device.classes and schema.task != "classification":
            raise InputError(
                f"The device {device.name} is tied to classes, and regression has none. Remove "
                "them."
            )
        if max(device.classes, default=-1) >= schema.classes:
            raise InputError(
                f"The device {device.name} is tied to class {max(device.classes)}, and the data "
                f"has the classes 0 to {schema.classes - 1}. Use only those."
            )


def _quotas(shares: list[float], users: int, rng: np.random.Generator) -> list[int]:
    """Return each share's number of users, to within one. A random offset rounds them."""
    ends = np.cumsum(shares) / sum(shares or [1]) * users
    quotas = np.diff(np.minimum(np.floor(ends + rng.uniform(1e-6, 1 - 1e-6)), users), prepend=0)
    return [int(quota) for quota in quotas]
