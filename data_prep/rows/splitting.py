"""Splitting each user's rows into train and test, with every group whole and no row lost."""

from random import Random

import numpy as np

from fedpace.data_prep import leaf_steps
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.rows.groups import latest_of_groups, spanning
from fedpace.data_prep.source import Array, Rows, User, numbered, owner_numbers, take


class RowSplitter:
    """A splitter of one user's rows at a time into train and test.

    Groups that several users hold, and users who are too small to split, are pooled and split
    beforehand, as if they were one more user.
    """

    def __init__(self, rows: Rows, groups: Array, options: PrepareOptions) -> None:
        self._groups, self._labels, self._options = groups, rows.y, options
        self._rng = Random(options.spltseed)
        self._times = None if rows.times is None else latest_of_groups(rows.times, groups)
        owners = owner_numbers(rows.users, len(groups))
        is_grouped = np.bincount(groups)[groups] > 1
        # -s iid makes new users.
        shared = is_grouped if options.s == "iid" else spanning(groups, owners)
        pieces = groups if self._times is None else numbered(self._times)
        held = np.unique((owners * len(groups) + pieces)[~shared]) // len(groups)
        self._pooled = shared | (np.bincount(held, minlength=owners.max() + 1)[owners] < 2)
        self._is_plain = ~(self._pooled | is_grouped) & (self._times is None)
        self._tested = np.zeros(len(groups), bool)
        pooled = np.flatnonzero(self._pooled)
        # A stream of its own, so that the other users are split as they would be without these.
        rng = Random(f"pooled {options.spltseed}")
        self._tested[pooled] = self._choose(pooled, rng, by_rounding=not self._pooled.all())

    def split(self, user: User) -> User:
        """Return the user with its rows divided into train and test."""
        rows = user.train.x
        if len(rows) > 1 and self._is_plain[rows].all():
            tested = ~self._train_mask(user.train.y, self._train_size(len(rows)), self._rng)
        else:
            tested, unpooled = self._tested[rows], ~self._pooled[rows]
            tested[unpooled] = self._choose(rows[unpooled], self._rng)
        return User(user.name, take(user.train, ~tested), take(user.train, tested))

    def _train_size(self, count: int) -> int:
        return max(1, int(self._options.tf * count))

    def _choose(self, rows: Array, rng: Random, by_rounding: bool = False) -> Array:
        """Return a mask of the test rows. LEAF's rule tests at least one, and rounding may not."""
        if not len(rows):
            return np.zeros(0, bool)
        _, firsts, inverse = np.unique(self._groups[rows], return_index=True, return_inverse=True)
        labels, count = self._labels[rows[firsts]], len(firsts)
        if self._times is None:
            train_size = (
                max(1, round(self._options.tf * count)) if by_rounding else self._train_size(count)
            )
            return np.asarray(~self._train_mask(labels, train_size, rng)[inverse])
        times, tested = self._times[rows[firsts]], np.zeros(count, bool)
        strata = labels if self._options.stratify else np.zeros(count)
        for in_stratum in (strata == stratum for stratum in np.unique(strata)):
            tested[in_stratum] = _latest(times[in_stratum], self._train_size(in_stratum.sum()))
        return np.asarray(tested[inverse])

    def _train_mask(self, labels: Array, train_size: int, rng: Random) -> Array:
        if self._options.stratify:
            return leaf_steps.stratified_mask(labels, train_size, rng)
        return leaf_steps.random_mask(len(labels), train_size, rng)


def _latest(times: Array, train_size: int) -> Array:
    """Mask all but the `train_size` earliest times.

    Equal times stay together, and the first are never taken.
    """
    ordered = np.sort(times)
    edge = ordered[train_size] if train_size < len(times) else np.inf
    return np.asarray((times >= edge) & (times > ordered[0]))
