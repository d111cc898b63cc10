"""The users who can be asked at one moment.

Listing them takes a step for each user of the run. Where those are many, random users are tried
until enough have proved to be there. Each then has the same chance as in a draw from the list.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.user_lists import Indices, Mask, among, index_of

# Beyond these, so few are there that listing them is quicker.
TRIALS, TRIALS_A_USER = 2000, 200


class AvailabilityMask(Protocol):
    def everyone(self) -> Mask: ...

    def has(self, place: int) -> bool: ...


@dataclass(frozen=True, eq=False)
class CandidatePool:
    users: list[str]
    """All who train, sorted."""
    presence: AvailabilityMask | None = None
    is_free: Callable[[str], bool] | None = None
    by_trial: bool = False

    @property
    def is_everybody(self) -> bool:
        return not (self.presence or self.is_free)

    @cached_property
    def listed(self) -> list[str]:
        present = among(self.users, self._present) if self.presence else self.users
        return list(filter(self.is_free, present)) if self.is_free else present

    def at_most(self, count: int) -> int:
        """That count, or how many are there if they are fewer."""
        if self.by_trial and not self.is_everybody:
            step = max(1, len(self.users) // (TRIALS + TRIALS_A_USER * count))
            found = filter(self._has, range(0, len(self.users), step))
            if len(list(islice(found, count))) == count:
                return count
        return min(count, len(self.listed))

    def __contains__(self, user: str) -> bool:
        place = index_of(self.users, user)
        return place is not None and self._has(place)

    def sample(
        self, rng: np.random.Generator, count: int, totals: NDArray[np.int64] | None = None
    ) -> list[str]:
        """That many different ones, or all. `totals` are the running sums of users' weights."""
        found: dict[int, None] = {}
        for place in islice(self._tries(rng, count, totals), TRIALS + TRIALS_A_USER * count):
            if place not in found and self._has(place):
                found[place] = None
                if len(found) == count:
                    return [self.users[place] for place in found]
        drawn = [*found, *self._from_list(rng, count - len(found), totals, list(found))]
        return [self.users[place] for place in drawn]

    def _tries(
        self, rng: np.random.Generator, count: int, totals: NDArray[np.int64] | None
    ) -> Iterator[int]:
        while True:
            lots = rng.integers(len(self.users) if totals is None else totals[-1], size=4 * count)
            yield from (lots if totals is None else totals.searchsorted(lots, "right")).tolist()

    def _from_list(
        self,
        rng: np.random.Generator,
        count: int,
        totals: NDArray[np.int64] | None,
        taken: list[int],
    ) -> Indices:
        places = np.setdiff1d(np.flatnonzero(self._present), taken, assume_unique=True)
        if self.is_free:
            places = places[np.fromiter((self.is_free(self.users[p]) for p in places), bool)]
        if len(places) <= count:
            return places
        weights = np.ones(len(places)) if totals is None else np.diff(totals, prepend=0)[places]
        return rng.choice(places, count, False, weights / weights.sum())

    @cached_property
    def _present(self) -> Mask:
        return self.presence.everyone() if self.presence else np.ones(len(self.users), bool)

    def _has(self, place: int) -> bool:
        is_present = not self.presence or self.presence.has(place)
        return is_present and (not self.is_free or self.is_free(self.users[place]))
