"""Splitting each user's rows into train and test, with every group whole and no row lost."""

from random import Random

import numpy as np

from fedpace.data_prep import leaf_steps
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.rows.groups import latest_of_groups, spanning
from fedpace.data_prep.source import Array, Rows, User, numbered, take


class RowSplitter:
    """Splits users one by one. A group that several of them hold, and a user who is too small to
    split, get their sides beforehand, as if they were all of one more user."""

    def __init__(self, rows: Rows, groups: Array, options: PrepareOptions) -> None:
        self._groups, self._labels, self._options = groups, rows.y, options
        self._rng = Random(options.spltseed)
        self._times = None if rows.times is None else latest_of_groups(rows.times, groups)
        owners = np.zeros(len(groups), np.intp) if rows.users is None else numbered(rows.users)
        is_grouped = np.bincount(groups)[groups] > 1
        # -s iid cuts the users anew.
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
        rows = user.train.x
        if len(rows) > 1 and self._is_plain[rows].all():
            tested = ~self._trained(user.train.y, self._kept(len(rows)), self._rng)
        else:
            tested, own = self._tested[rows], ~self._pooled[rows]
            tested[own] = self._choose(rows[own], self._rng)
        return User(user.name, take(user.train, ~tested), take(user.train, tested))

    def _kept(self, count: int) -> int:
        return max(1, int(self._options.tf * count))

    def _choose(self, rows: Array, rng: Random, by_rounding: bool = False) -> Array:
        """Which of those rows are tested. LEAF's rule tests at least one, and rounding need not."""
        if not len(rows):
            return np.zeros(0, bool)
        _, firsts, inverse = np.unique(self._groups[rows], return_index=True, return_inverse=True)
        labels, count = self._labels[rows[firsts]], len(firsts)
        if self._times is None:
            kept = max(1, round(self._options.tf * count)) if by_rounding else self._kept(count)
            return np.asarray(~self._trained(labels, kept, rng)[inverse])
        times, tested = self._times[rows[firsts]], np.zeros(count, bool)
        strata = labels if self._options.stratify else np.zeros(count)
        for among in (strata == stratum for stratum in np.unique(strata)):
            tested[among] = _latest(times[among], self._kept(among.sum()))
        return np.asarray(tested[inverse])

    def _trained(self, labels: Array, kept: int, rng: Random) -> Array:
        if self._options.stratify:
            return leaf_steps.stratified(labels, kept, rng)
        return leaf_steps.chosen(len(labels), kept, rng)


def _latest(times: Array, kept: int) -> Array:
    """All but the `kept` earliest. Equal times stay together, and the first are never taken."""
    ordered = np.sort(times)
    edge = ordered[kept] if kept < len(times) else np.inf
    return np.asarray((times >= edge) & (times > ordered[0]))
