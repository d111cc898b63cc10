"""Giving each user its device, for the whole run."""

import numpy as np

from fedpace.common.config import Device
from fedpace.common.data.user_lists import index_of
from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from fedpace.server.population import ByUser, Population

UNOWNED = -1


def assign(devices: list[Device], population: Population, seed: int) -> ByUser[Device]:
    """Named users first. Then devices with classes take the users who hold most of those."""
    users, census = population.users, population.census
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
    for number, samples in zip(tied, census.grouped.T, strict=True):
        fitness = samples[left] / np.maximum(1, census.sizes[left, 0])
        best = np.argsort(-fitness, kind="stable")[: quotas.pop(number)]
        owned[left[best]], left = number, np.delete(left, best)
    owned[left] = np.repeat(list(quotas), list(quotas.values()))
    return ByUser(users, devices, owned)


def slow_rate(owned: ByUser[Device]) -> float:
    """Up to which a user is slow: the lowest quarter, with any ties, but none of the quickest."""
    rates = np.sort(np.array([device.step_rate for device in owned.choices])[owned.numbers])
    quarter = rates[: (len(rates) + 3) // 4]
    return float(quarter[quarter < rates[-1]].max(initial=0))


def _check(devices: list[Device], population: Population) -> None:
    named = (device.user for device in devices if device.user)
    if strangers := sorted(user for user in named if user not in population.slot_of):
        raise InputError(f"The fleet names the user {strangers[0]!r}, who is not in the data.")
    schema = population.schema
    for device in devices:
        if device.classes and schema.task != "classification":
            raise InputError(
                f"The device {device.name} is tied to classes, and regression has none."
            )
        if max(device.classes, default=-1) >= schema.classes:
            raise InputError(
                f"The device {device.name} is tied to class {max(device.classes)}, and the data "
                f"has the classes 0 to {schema.classes - 1}."
            )


def _quotas(shares: list[float], users: int, rng: np.random.Generator) -> list[int]:
    """Each within one of its share. The offset decides who gets the odd ones."""
    ends = np.cumsum(shares) / sum(shares or [1]) * users
    quotas = np.diff(np.minimum(np.floor(ends + rng.uniform(1e-6, 1 - 1e-6)), users), prepend=0)
    return [int(quota) for quota in quotas]
