"""When each user's device can train, by a trace that repeats. Times are kept in microseconds, so
that the end of a wait is exactly the start of a stretch."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from difflib import get_close_matches
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config, Device
from fedpace.common.config.fleet_csv import DAY, Stretch, Trace, read_trace
from fedpace.common.data.user_lists import Mask, among
from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from fedpace.server.population import ByUser

MICRO, HOUR = 10**6, 3600
GENERATED_PATTERNS = 1000


class Availability:
    def __init__(self, trace: Trace, names: ByUser[str]) -> None:
        """`names` has each user's name in the trace."""
        self._period = max(1, round(trace.period * MICRO))
        used, self._patterns = np.unique(names.numbers, return_inverse=True)
        self._own = [self._joined(trace.stretches[names.choices[number]]) for number in used]
        self._stretches_of = ByUser(names.users, self._own, self._patterns)
        rows = [(number, *each) for number, own in enumerate(self._own) for each in own]
        self._owners, self._starts, self._ends = np.array(rows, np.int64).T

    @classmethod
    def of(cls, config: Config, devices: ByUser[Device], trains: Mask) -> Self:
        """Of those users who train."""
        file = config.fleet.trace_file
        trace = read_trace(file, config.fleet.trace_period) if file else _day_and_night()
        trace = _spelled_as(trace, {device.name for device in config.fleet.members})
        return cls(trace, _names(config, trace, devices, trains))

    def __str__(self) -> str:
        """How the trace was read, for its author to check."""
        shares = np.bincount(self._owners, self._ends - self._starts)[self._patterns] / self._period
        return (
            f"The trace has {len(self._own):,} pattern(s) and repeats every "
            f"{self._period / MICRO:,.10g} s. A user is available {shares.mean():.1%} of the time."
        )

    def present(self, clock: float) -> NDArray[np.bool_]:
        now, patterns = self._phase(clock), np.zeros(len(self._own), bool)
        patterns[self._owners[(self._starts <= now) & (now < self._ends)]] = True
        return np.asarray(patterns[self._patterns])

    def has(self, place: int, clock: float) -> bool:
        """One of `present`'s answers."""
        now, own = self._phase(clock), self._own[self._patterns[place]]
        before = bisect_right(own, (now, self._period))
        return before > 0 and now < own[before - 1][1]

    def next_opening(self, clock: float) -> float:
        """The first later moment at which any stretch starts."""
        wait = ((self._starts - self._phase(clock) - 1) % self._period).min() + 1
        return round(clock + int(wait) / MICRO, 6)

    def stays(self, user: str, clock: float) -> float:
        """For how many more seconds."""
        now, own = self._phase(clock), self._stretches_of[user]
        if own == [(0, self._period)]:
            return math.inf
        end = next((end for start, end in own if start <= now < end), now)
        if end == self._period and own[0][0] == 0:
            end += own[0][1]
        return (end - now) / MICRO

    def _phase(self, clock: float) -> int:
        return round(clock * MICRO) % self._period

    def _joined(self, stretches: list[Stretch]) -> list[tuple[int, int]]:
        """Within one period, in order, and with a gap between any two."""
        pieces, found = [], list[tuple[int, int]]()
        for first, last in stretches:
            start = self._phase(first)
            end = start + max(1, round((last - first) * MICRO))
            pieces += [(start, min(end, self._period))]
            pieces += [(0, min(end - self._period, self._period))] * (end > self._period)
        for start, end in sorted(pieces):
            if found and start <= found[-1][1]:
                found[-1] = found[-1][0], max(end, found[-1][1])
            else:
                found.append((start, end))
        return found


def _spelled_as(trace: Trace, devices: set[str]) -> Trace:
    """A device's name is the fleet's, whatever its case and spacing."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name.casefold())

    spellings = {plain(name): name for name in devices if plain(name) and trace.column == "device"}
    stretches = defaultdict[str, list[Stretch]](list)
    for name, own in trace.stretches.items():
        stretches[name if name in devices else spellings.get(plain(name), name)] += own
    return trace._replace(stretches=dict(stretches))


def _names(config: Config, trace: Trace, devices: ByUser[Device], trains: Mask) -> ByUser[str]:
    given, source = trace.stretches.keys() - {""}, config.fleet.trace
    users = among(devices.users, trains)
    if trace.column == "user":
        wanted, known = ByUser(users, users, np.arange(len(users))), set(devices)
    else:
        used, numbers = np.unique(devices.numbers[trains], return_inverse=True)
        wanted = ByUser(users, [devices.choices[number].name for number in used], numbers)
        known = {device.name for device in config.fleet.members}
    if trace.column == "device" and not (given & known or "" in trace.stretches):
        for name in sorted(given)[:100] if config.fleet.trace_file else []:
            for meant in get_close_matches(name.casefold(), sorted(known - {"device"}), 1, 0.85):
                raise InputError(f"{source} names the device {name!r}. Did you mean {meant!r}?")
        # Devices that somebody else observed: each user behaves as one of them did.
        rng, names = stream(config.seed, "trace"), sorted(given)
        deck = rng.permutation(len(names))
        return ByUser(users, names, deck[rng.permutation(len(users)) % len(deck)])
    if strangers := sorted(given - known):
        where = "the data" if trace.column == "user" else "the fleet"
        raise InputError(
            f"{source} names the {trace.column} {strangers[0]!r}, and {where} has none."
        )
    if (missing := sorted(set(wanted.choices) - given)) and "" not in trace.stretches:
        raise InputError(
            f"{source} has no row for the {trace.column} {missing[0]!r}. Add one, or rows with no "
            f"{trace.column} for all the others."
        )
    names = ["", *sorted(given)]
    numbering = {name: number for number, name in enumerate(names)}
    numbers = np.array([numbering.get(name, 0) for name in wanted.choices])
    return ByUser(users, names, numbers[wanted.numbers])


def _day_and_night() -> Trace:
    """Made up, not measured: phones that charge overnight, and up to three times in the day."""
    rng, stretches = stream(0, "day and night"), {}
    for number in range(GENERATED_PATTERNS):
        hours = [(rng.normal(23, 1.5), max(1, rng.normal(7.5, 1)))]
        hours += [(rng.uniform(8, 22), rng.uniform(1 / 3, 1.5)) for _ in range(rng.integers(4))]
        seconds = [(round(start * HOUR), round((start + span) * HOUR)) for start, span in hours]
        stretches[f"generated {number}"] = [(float(start), float(end)) for start, end in seconds]
    return Trace("device", stretches, DAY)
