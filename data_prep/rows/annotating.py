"""Turning users who hold row indices into blocks of samples and their annotations."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.annotations import GROUP, ID_PREFIX, RAW, ROW, TIME, WEIGHT, Annotations
from fedpace.common.data.moments import WEIGHT_FACTOR
from fedpace.common.data.samples import Block, Samples
from fedpace.common.data.texts import TEXT_PREFIX
from fedpace.common.errors import InputError
from fedpace.data_prep.layouts import in_blocks
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.rows.groups import latest_of_groups, spanning
from fedpace.data_prep.source import Array, Rows, SampleEncoder, User


class Annotator:
    """The last step for a source that is read whole, which loads its rows and annotates them."""

    def __init__(self, rows: Rows, groups: Array, encoder: SampleEncoder) -> None:
        self._rows, self._groups, self._coding = rows, groups, encoder
        self._blocks: list[Block] = []
        self.weight_unit = 1.0
        self.raw_features: list[int] = []

    def blocks(self, users: Iterable[User]) -> Iterator[Block]:
        """Yield the users in blocks, with their row indices replaced by the samples."""
        rows, load = self._rows, self._coding.load
        for block in in_blocks(users, load(rows.x[:1]).nbytes):
            self._blocks.append(block)
            yield block._replace(
                splits=[
                    Samples(
                        load(rows.x[indices]), y if rows.targets is None else rows.targets[indices]
                    )
                    for indices, y in block.splits
                ]
            )

    def choose_weight_unit(self, options: PrepareOptions, may_scale: bool) -> None:
        """Choose the divisor of the sample weights. Call it after all blocks have been read."""
        if self._rows.weights is None or not len(train_rows := self._source_rows(0)):
            return
        if not (mean := float(self._rows.weights[train_rows].mean())):
            raise InputError(
                "Every training row has a weight of 0, so nothing would be learnt. Correct the "
                "weights, or name another --weight-column."
            )
        if options.like_schema:
            self.weight_unit = options.like_schema.weight_unit
        elif may_scale and not 1 / WEIGHT_FACTOR <= mean <= WEIGHT_FACTOR:
            self.weight_unit = mean
            note(f"The weights are divided by their mean, {mean:.4g}. --scale none keeps them.")

    def annotations(self) -> list[tuple[Array, Annotations]]:
        """Return each split's user sizes and annotations, with the users sorted by id."""
        if not self._blocks:
            return []
        names = [name for block in self._blocks for name in block.users]
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        sizes = np.concatenate([block.sizes for block in self._blocks]).T
        owners = [np.repeat(ranks, counts) for counts in sizes]
        indices = [self._source_rows(split) for split in (0, 1)]
        arrays = self._arrays(indices[0], owners[0])
        return [
            (counts[np.argsort(ranks)], {name: array[ordered] for name, array in arrays.items()})
            for counts, users, row_indices in zip(sizes, owners, indices, strict=True)
            for ordered in [row_indices[np.argsort(users, kind="stable")]]
        ]

    def _source_rows(self, split: int) -> Array:
        parts = (block.splits[split].x for block in self._blocks)
        return np.concatenate([np.empty(0, np.intp), *parts])

    def _arrays(self, train_rows: Array, owners: Array) -> Annotations:
        """Return the annotations of all rows, given the training rows and their users."""
        rows, groups = self._rows, self._groups
        arrays = {ID_PREFIX + name: ids for name, ids in rows.ids.items()} | {ROW: rows.numbers}
        if rows.times is not None or groups.max() + 1 < len(groups):
            shared = groups[train_rows][spanning(groups[train_rows], owners)]
            arrays[GROUP] = np.where(np.isin(groups, shared), -1 - groups, groups)
        if rows.times is not None:
            times = latest_of_groups(rows.times, groups)
            earlier, overall = (
                np.searchsorted(np.sort(t), times) for t in (times[train_rows], times)
            )
            # The fraction keeps the test rows in order too, for whoever splits them again.
            arrays[TIME] = (earlier + overall / len(times)) / (len(train_rows) + 1)
        if rows.weights is not None:
            arrays[WEIGHT] = (rows.weights / self.weight_unit).astype(np.float32)
        if rows.texts is not None:
            arrays |= {f"{TEXT_PREFIX}{number}": texts for number, texts in enumerate(rows.texts.T)}
        if self.raw_features:
            arrays[RAW] = rows.x[..., self.raw_features]
        return arrays
