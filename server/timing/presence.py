"""Whose devices are there at one moment: by each one's chance in that round, and by any trace."""

import math

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.user_lists import Mask
from fedpace.common.seeding import stream
from fedpace.server.timing.availability import Availability


class AvailabilityMask:
    """Users are known by their places among those who train."""

    def __init__(
        self,
        seed: int,
        number: int,
        clock: float,
        chances: NDArray[np.float64],
        trace: Availability | None,
    ) -> None:
        self._chances, self._trace, self._clock = chances, trace, clock
        self._rng, self._next = stream(seed, "availability", number), 0
        self._first: int | None = None

    def everyone(self) -> Mask:
        """Chance alone never leaves nobody: the server would wait for the first to come."""
        self._move_to(0, len(self._chances))
        waits = self._rng.random(len(self._chances)) / self._chances
        if self._trace:
            waits[~self._trace.present(self._clock)] = math.inf
        present = waits < 1
        if math.isfinite(waits.min()):
            self._first = int(waits.argmin())
            present[self._first] = True
        return present

    def has(self, place: int) -> bool:
        """What `everyone` says of one user. Only that can find out if chance leaves nobody."""
        if self._trace and not self._trace.has(place, self._clock):
            return False
        if self._chances[place] == 1 or place == self._first:
            return True
        self._move_to(place, 1)
        return bool(self._rng.random() / self._chances[place] < 1)

    def _move_to(self, place: int, draws: int) -> None:
        """Each user has one number of the stream, which can be wound either way at once."""
        bits = self._rng.bit_generator
        assert isinstance(bits, np.random.PCG64)
        bits.advance(place - self._next)
        self._next = place + draws
