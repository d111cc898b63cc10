"""When each user's device can train: by a trace that repeats, and by chance in each round."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from difflib import get_close_matches
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config, Device
from fedpace.common.config.fleet_csv import DAY, Interval, Trace, read_trace
from fedpace.common.data.user_lists import Mask, among
from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from fedpace.server.population import ByUser

MICRO, HOUR = 10**6, 3600
GENERATED_PATTERNS = 1000


class Availability:
    """Users' availability by a trace. Times are kept in microseconds, so that the end of a wait is
    exactly the start of an interval."""

    def __init__(self, trace: Trace, names: ByUser[str]) -> None:
        """`names` has each user's name in the trace."""
        self._period = max(1, round(trace.period * MICRO))
        used, self._patterns = np.unique(names.numbers, return_inverse=True)
        self._intervals = [self._joined(trace.intervals[names.choices[number]]) for number in used]
        self._intervals_of = ByUser(names.users, self._intervals, self._patterns)
        rows = [
            (number, *each)
            for number, intervals in enumerate(self._intervals)
            for each in intervals
        ]
        self._owners, self._starts, self._ends = np.array(rows, np.int64).T

    @classmethod
    def of(cls, config: Config, devices: ByUser[Device], trains: Mask) -> Self:
        """Return the config's trace, for the users who train."""
        file = config.fleet.trace_file
        trace = read_trace(file, config.fleet.trace_period) if file else _day_and_night()
        trace = _spelled_as(trace, {device.name for device in config.fleet.members})
        return cls(trace, _names(config, trace, devices, trains))

    def __str__(self) -> str:
        """Say how the trace was read, for its author to check."""
        shares = np.bincount(self._owners, self._ends - self._starts)[self._patterns] / self._period
        return (
            f"The trace has {len(self._intervals):,} pattern(s) and repeats every "
            f"{self._period / MICRO:,.10g} s. A user is available {shares.mean():.1%} of the time."
        )

    @property
    def period(self) -> float:
        """The seconds after which the trace repeats."""
        return self._period / MICRO

    def present(self, clock: float) -> NDArray[np.bool_]:
        """Return which users are available at that time."""
        now, patterns = self._phase(clock), np.zeros(len(self._intervals), bool)
        patterns[self._owners[(self._starts <= now) & (now < self._ends)]] = True
        return np.asarray(patterns[self._patterns])

    def has(self, index: int, clock: float) -> bool:
        """Return whether the user at that index is."""
        now, intervals = self._phase(clock), self._intervals[self._patterns[index]]
        before = bisect_right(intervals, (now, self._period))
        return before > 0 and now < intervals[before - 1][1]

    def next_opening(self, clock: float) -> float:
        """Return the first later time at which any interval starts."""
        wait = ((self._starts - self._phase(clock) - 1) % self._period).min() + 1
        return round(clock + int(wait) / MICRO, 6)

    def stays(self, user: str, clock: float) -> float:
        """Return for how many more seconds a user is available."""
        now, intervals = self._phase(clock), self._intervals_of[user]
        if intervals == [(0, self._period)]:
            return math.inf
        end = next((end for start, end in intervals if start <= now < end), now)
        if end == self._period and intervals[0][0] == 0:
            end += intervals[0][1]
        return (end - now) / MICRO

    def _phase(self, clock: float) -> int:
        return round(clock * MICRO) % self._period

    def _joined(self, intervals: list[Interval]) -> list[tuple[int, int]]:
        """Return the intervals within one period, in order, with overlaps merged."""
        pieces, found = [], list[tuple[int, int]]()
        for first, last in intervals:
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
    """Return the trace with the fleet's spelling of device names, whatever their case and
    spacing."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name.casefold())

    spellings = {plain(name): name for name in devices if plain(name) and trace.column == "device"}
    merged = defaultdict[str, list[Interval]](list)
    for name, intervals in trace.intervals.items():
        merged[name if name in devices else spellings.get(plain(name), name)] += intervals
    return trace._replace(intervals=dict(merged))


def _names(config: Config, trace: Trace, devices: ByUser[Device], trains: Mask) -> ByUser[str]:
    given, source = trace.intervals.keys() - {""}, config.fleet.trace
    users = among(devices.users, trains)
    if trace.column == "user":
        wanted, known = ByUser(users, users, np.arange(len(users))), set(devices)
    else:
        used, numbers = np.unique(devices.numbers[trains], return_inverse=True)
        wanted = ByUser(users, [devices.choices[number].name for number in used], numbers)
        known = {device.name for device in config.fleet.members}
    if trace.column == "device" and not (given & known or "" in trace.intervals):
        for name in sorted(given)[:100] if config.fleet.trace_file else []:
            for meant in get_close_matches(name.casefold(), sorted(known - {"device"}), 1, 0.85):
                raise InputError(f"{source} names the device {name!r}. Did you mean {meant!r}?")
        # Devices that somebody else observed: each user behaves as one of them did.
        rng, names = stream(config.seed, "trace"), sorted(given)
        order = rng.permutation(len(names))
        return ByUser(users, names, order[rng.permutation(len(users)) % len(order)])
    if unknown := sorted(given - known):
        where = "the data" if trace.column == "user" else "the fleet"
        raise InputError(
            f"{source} names the {trace.column} {unknown[0]!r}, and {where} has none. Correct or "
            "remove its rows."
        )
    if (missing := sorted(set(wanted.choices) - given)) and "" not in trace.intervals:
        raise InputError(
            f"{source} has no row for the {trace.column} {missing[0]!r}. Add one, or rows with no "
            f"{trace.column} for all the others."
        )
    names = ["", *sorted(given)]
    numbering = {name: number for number, name in enumerate(names)}
    numbers = np.array([numbering.get(name, 0) for name in wanted.choices])
    return ByUser(users, names, numbers[wanted.numbers])


def _day_and_night() -> Trace:
    """Return a generated trace of phones that charge overnight, and up to three times a day."""
    rng, intervals = stream(0, "day and night"), {}
    for number in range(GENERATED_PATTERNS):
        hours = [(rng.normal(23, 1.5), max(1, rng.normal(7.5, 1)))]
        hours += [(rng.uniform(8, 22), rng.uniform(1 / 3, 1.5)) for _ in range(rng.integers(4))]
        seconds = [(round(start * HOUR), round((start + span) * HOUR)) for start, span in hours]
        intervals[f"generated {number}"] = [(float(start), float(end)) for start, end in seconds]
    return Trace("device", intervals, DAY)


class AvailabilityMask:
    """Who is available at one moment. Users are known by their indices among those who train."""

    def __init__(
        self,
        seed: int,
        round_number: int,
        clock: float,
        chances: NDArray[np.float64],
        trace: Availability | None,
    ) -> None:
        self._chances, self._trace, self._clock = chances, trace, clock
        self._rng, self._next = stream(seed, "availability", round_number), 0
        self._first: int | None = None

    def everyone(self) -> Mask:
        """Return the whole mask. Chance alone never leaves nobody, as the server would wait for the
        first to come."""
        self._move_to(0, len(self._chances))
        with np.errstate(divide="ignore"):
            waits = self._rng.random(len(self._chances)) / self._chances
        if self._trace:
            waits[~self._trace.present(self._clock)] = math.inf
        present = waits < 1
        if math.isfinite(waits.min()):
            self._first = int(waits.argmin())
            present[self._first] = True
        return present

    def has(self, index: int) -> bool:
        """Return one user's entry. Only `everyone` can find out whether chance has left nobody."""
        if not self._chances[index] or (self._trace and not self._trace.has(index, self._clock)):
            return False
        if self._chances[index] == 1 or index == self._first:
            return True
        self._move_to(index, 1)
        return bool(self._rng.random() / self._chances[index] < 1)

    def _move_to(self, index: int, draws: int) -> None:
        """Jump to a user's number in the random stream, which takes the same time either way."""
        bits = self._rng.bit_generator
        assert isinstance(bits, np.random.PCG64)
        bits.advance(index - self._next)
        self._next = index + draws
