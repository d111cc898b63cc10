"""From users who hold row numbers to their samples, and to what the dataset keeps beside them."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.annotations import GROUP, ID_PREFIX, ROW, TIME, WEIGHT, Annotations
from fedpace.common.data.samples import Block, Samples
from fedpace.common.errors import InputError
from fedpace.data_prep.blocks import in_blocks
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.rows.groups import latest_of_groups, spanning
from fedpace.data_prep.source import Array, Coding, Rows, User

# Weights multiply the learning rate, so a mean beyond this factor of 1 would spoil training.
WEIGHT_FACTOR = 4


class Annotator:
    """The last step for a source that was read whole."""

    def __init__(self, rows: Rows, groups: Array, coding: Coding) -> None:
        self._rows, self._groups, self._coding = rows, groups, coding
        self._blocks: list[Block] = []
        self.weight_unit = 1.0

    def blocks(self, users: Iterable[User]) -> Iterator[Block]:
        rows, load = self._rows, self._coding.load
        for block in in_blocks(users, load(rows.x[:1]).nbytes):
            self._blocks.append(block)
            yield block._replace(splits=[Samples(load(rows.x[at]), y) for at, y in block.splits])

    def settle_weights(self, options: PrepareOptions, may_scale: bool) -> None:
        """Once the blocks have passed."""
        if self._rows.weights is None or not len(trained := self._places(0)):
            return
        if not (mean := float(self._rows.weights[trained].mean())):
            raise InputError("Every training row has a weight of 0, so nothing would be learnt.")
        if options.like_schema:
            self.weight_unit = options.like_schema.weight_unit
        elif may_scale and not 1 / WEIGHT_FACTOR <= mean <= WEIGHT_FACTOR:
            self.weight_unit = mean
            note(f"The weights are divided by their mean, {mean:.4g}. --scale none keeps them.")

    def annotations(self) -> list[tuple[Array, Annotations]]:
        """For each split, every user's number of samples and the arrays, with users by id."""
        if not self._blocks:
            return []
        names = [name for block in self._blocks for name in block.users]
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        sizes = np.concatenate([block.sizes for block in self._blocks]).T
        owners = [np.repeat(ranks, each) for each in sizes]
        places = [self._places(split) for split in (0, 1)]
        arrays = self._arrays(places[0], owners[0])
        return [
            (each[np.argsort(ranks)], {name: array[ordered] for name, array in arrays.items()})
            for each, own, at in zip(sizes, owners, places, strict=True)
            for ordered in [at[np.argsort(own, kind="stable")]]
        ]

    def _places(self, split: int) -> Array:
        parts = (block.splits[split].x for block in self._blocks)
        return np.concatenate([np.empty(0, np.intp), *parts])

    def _arrays(self, trained: Array, owners: Array) -> Annotations:
        """For all rows. Takes the training rows, and their users."""
        rows, groups = self._rows, self._groups
        arrays = {ID_PREFIX + name: ids for name, ids in rows.ids.items()} | {ROW: rows.numbers}
        if rows.times is not None or groups.max() + 1 < len(groups):
            shared = groups[trained][spanning(groups[trained], owners)]
            arrays[GROUP] = np.where(np.isin(groups, shared), -1 - groups, groups)
        if rows.times is not None:
            times = latest_of_groups(rows.times, groups)
            earlier, overall = (np.searchsorted(np.sort(t), times) for t in (times[trained], times))
            # The fraction keeps the test rows in order too, for whoever splits them again.
            arrays[TIME] = (earlier + overall / len(times)) / (len(trained) + 1)
        if rows.weights is not None:
            arrays[WEIGHT] = (rows.weights / self.weight_unit).astype(np.float32)
        return arrays
