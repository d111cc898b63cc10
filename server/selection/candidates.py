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
TRIALS, TRIALS_PER_USER = 2000, 200


class Available(Protocol):
    """Which users' devices are available, by the users' indices."""

    def everyone(self) -> Mask:
        """Return the whole mask."""

    def has(self, index: int) -> bool:
        """Return one entry of it."""


@dataclass(frozen=True, eq=False)
class CandidatePool:
    """The users who can be asked to train at one moment."""

    users: list[str]
    """All users who train, sorted."""
    available: Available | None = None
    is_free: Callable[[str], bool] | None = None
    rejection_sampling: bool = False

    @property
    def is_everybody(self) -> bool:
        """Whether every user is a candidate."""
        return not (self.available or self.is_free)

    @cached_property
    def listed(self) -> list[str]:
        """The candidates, sorted."""
        present = among(self.users, self._present) if self.available else self.users
        return list(filter(self.is_free, present)) if self.is_free else present

    def at_most(self, count: int) -> int:
        """Return that count, or the number of candidates if they are fewer."""
        if self.rejection_sampling and not self.is_everybody:
            step = max(1, len(self.users) // (TRIALS + TRIALS_PER_USER * count))
            found = filter(self._has, range(0, len(self.users), step))
            if len(list(islice(found, count))) == count:
                return count
        return min(count, len(self.listed))

    def __contains__(self, user: str) -> bool:
        index = index_of(self.users, user)
        return index is not None and self._has(index)

    def sample(
        self, rng: np.random.Generator, count: int, totals: NDArray[np.int64] | None = None
    ) -> list[str]:
        """Return that many different candidates, or all. `totals` are the running sums of users'
        weights."""
        found: dict[int, None] = {}
        for index in islice(self._tries(rng, count, totals), TRIALS + TRIALS_PER_USER * count):
            if index not in found and self._has(index):
                found[index] = None
                if len(found) == count:
                    return [self.users[index] for index in found]
        drawn = [*found, *self._from_list(rng, count - len(found), totals, list(found))]
        return [self.users[index] for index in drawn]

    def _tries(
        self, rng: np.random.Generator, count: int, totals: NDArray[np.int64] | None
    ) -> Iterator[int]:
        while True:
            draws = rng.integers(len(self.users) if totals is None else totals[-1], size=4 * count)
            yield from (draws if totals is None else totals.searchsorted(draws, "right")).tolist()

    def _from_list(
        self,
        rng: np.random.Generator,
        count: int,
        totals: NDArray[np.int64] | None,
        taken: list[int],
    ) -> Indices:
        indices = np.setdiff1d(np.flatnonzero(self._present), taken, assume_unique=True)
        if self.is_free:
            indices = indices[np.fromiter((self.is_free(self.users[p]) for p in indices), bool)]
        if len(indices) <= count:
            return indices
        weights = np.ones(len(indices)) if totals is None else np.diff(totals, prepend=0)[indices]
        return rng.choice(indices, count, False, weights / weights.sum())

    @cached_property
    def _present(self) -> Mask:
        return self.available.everyone() if self.available else np.ones(len(self.users), bool)

    def _has(self, index: int) -> bool:
        is_present = not self.available or self.available.has(index)
        return is_present and (not self.is_free or self.is_free(self.users[index]))
