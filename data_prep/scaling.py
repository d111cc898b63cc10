"""Filling gaps and scaling, by what the training samples alone say."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.samples import Block, Samples
from fedpace.common.data.schema import Scaling, Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, Source
from fedpace.data_prep.spool import Spool

# Plain SGD at ordinary rates overshoots on values much larger than 1, and crawls on tiny ones.
LARGE, TINY = 10, 0.01
LARGEST_ELSEWHERE = 2 * LARGE
SHOWN = 4
# So that a yes which is rare here cannot swamp the other features where it is common.
LEAST_FLAG_SPREAD = 0.1


class Moments:
    """Each channel's mean and spread, a block of rows at a time (Chan et al.), gaps aside."""

    def __init__(self) -> None:
        self.rows = 0
        self.count = self.mean = self._squares = np.zeros(1)
        self._is_flag = np.ones(1, bool)

    def add(self, values: Array) -> None:
        """Takes rows by channels."""
        known = ~np.isnan(values)
        count = known.sum(axis=0)
        mean = np.where(known, values, 0).sum(axis=0, dtype=np.float64) / np.maximum(count, 1)
        squares = np.square(np.where(known, values - mean, 0)).sum(axis=0)
        share = count / np.maximum(self.count + count, 1)
        self._squares = self._squares + squares + np.square(mean - self.mean) * self.count * share
        self.mean = self.mean + (mean - self.mean) * share
        self._is_flag = self._is_flag & ((values == 0) | (values == 1) | ~known).all(axis=0)
        self.rows, self.count = self.rows + len(values), self.count + count

    @property
    def std(self) -> Array:
        """With the gaps filled. What is constant to float32's precision has none."""
        std = np.sqrt(self._squares / max(1, self.rows))
        return np.where(std > 1e-7 * np.abs(self.mean), std, 0)

    @property
    def size(self) -> Array:
        """The root of the mean square."""
        return np.asarray(np.hypot(self.mean, self.std))

    def scaling(self, spared: Array | bool = False, bounds: bool = False) -> Scaling:
        """With `bounds`, it is for features, which other sites may have in other proportions."""
        std, constant = self.std, self.std == 0
        if bounds:
            # Where most values are gaps, their filling would hide the spread of the others.
            std = (
                std * np.where(2 * self.count < self.rows, self.rows / self.count.clip(1), 1) ** 0.5
            )
            std = np.where(self._is_flag, std.clip(LEAST_FLAG_SPREAD), std)
        return Scaling(
            mean=np.where(spared, 0, self.mean).tolist(),
            std=np.where(spared | constant, 1, std).tolist(),
            bounded=tuple(np.flatnonzero(constant & np.logical_not(spared) & bounds).tolist()),
        )


def filled_and_scaled(x: Array, schema: Schema) -> Array:
    if schema.fill:
        x = np.where(np.isnan(x), np.array(schema.fill, np.float32), x)
    return schema.scaling.apply(x) if schema.scaling else x


class Standardiser:
    """The last step of a conversion. Unless --scale says, tables are scaled, users' other data
    where its values are far from 1 in size, and LEAF's and TFF's formats never."""

    def __init__(self, source: Source, options: PrepareOptions, scratch: Path) -> None:
        self._source, self._options, self._scratch = source, options, scratch
        self._is_asked = options.scale == "standard"
        self.decides = options.scale is None and bool(source.rows and source.labels)
        self._regression = bool(source.labels and source.labels.task == "regression")
        self._features, self._targets = Moments(), Moments()

    def blocks(self, blocks: Iterable[Block]) -> Iterator[Block]:
        if like := self._options.like_schema:
            return map(self._measure, _transformed(blocks, like))
        measured = map(self._measure, blocks)
        may_scale = self._is_asked or (self.decides and self._source.coding.kind != "image")
        return self._in_two_passes(measured) if may_scale or self._source.has_gaps else measured

    def describe(self, schema: Schema) -> Schema:
        """Once the users have passed."""
        fields: dict[str, Any] = {}
        features, columns, is_id = self._features, self._source.columns, self._is_id
        is_image = schema.kind == "image"
        if features.rows and not is_image and (columns or self._source.has_gaps):
            fields["fill"] = tuple(np.where(is_id, 0, features.mean).tolist())
        if self._scales(features, is_id) and (self._is_asked or not is_image) and not is_id.all():
            one_hot = [bool(column.categories) for column in columns for _ in column.features]
            spared = is_id | (np.array(one_hot) if columns and schema.kind == "vector" else False)
            fields["scaling"] = features.scaling(spared, bounds=not is_image)
        if self._scales(self._targets):
            fields["target_scaling"] = self._targets.scaling()
        return schema.model_copy(update=fields)

    def check_fit(self, like: Schema) -> None:
        """That the other site's scaling suits these samples, once they have passed."""
        sizes = np.where(self._is_id, 0, self._features.size)
        if like.scaling and self._features.rows and sizes.max() > LARGEST_ELSEWHERE:
            raise InputError(
                f"By the scaling of --like, {self._names(like)[sizes.argmax()]} is about "
                f"{sizes.max():,.0f} standard deviations from its mean here, and would swamp the "
                "other features. Check that both sites use one unit. If they do, prepare this "
                "site first and the other with --like."
            )

    def report(self, schema: Schema) -> None:
        if self._options.like_schema:
            return
        features, names = self._features, self._names(schema)
        if features.rows and (unknown := [names[i] for i in np.flatnonzero(features.count == 0)]):
            note(f"No training row has a value for {_some(unknown)}, so 0 is filled in.")
        scaled = ["features"] * bool(schema.scaling) + ["label"] * bool(schema.target_scaling)
        if self.decides and scaled:
            note(
                f"The {' and the '.join(scaled)} {'are' if schema.scaling else 'is'} scaled to a "
                "mean of 0 and a standard deviation of 1. --scale none keeps the values."
            )
        if self.decides or self._options.scale or "scale" not in self._source.coding.takes:
            return
        found = [
            f"{name} (about {size:.3g})"
            for moments, titles in ((features, names), (self._targets, ["the label"]))
            for name, size, odd in zip(titles, moments.size, _is_odd(moments), strict=True)
            if odd
        ]
        if found:
            warn(
                f"This format keeps its values, and some are far from 1 in size: {_some(found)}. "
                "Add --scale standard if they are measurements, or --scale none if they are ids."
            )

    @property
    def _is_id(self) -> Array:
        like = self._options.like_schema
        return np.array((like.id_ranges if like else self._source.id_ranges) or [0]) > 0

    def _scales(self, moments: Moments, spared: Array | bool = False) -> bool:
        is_needed = self._source.columns or (_is_odd(moments) & np.logical_not(spared)).any()
        return bool(moments.rows and (self._is_asked or (self.decides and is_needed)))

    def _names(self, schema: Schema) -> list[str]:
        if len(names := schema.feature_names) == len(self._features.mean):
            return names
        noun = "feature" if schema.kind == "vector" else "channel"
        return [f"{noun} {number + 1}" for number in range(len(self._features.mean))]

    def _measure(self, block: Block) -> Block:
        (x, y), kind = block.splits[0], self._source.coding.kind
        if self._is_asked and kind == "image" and x.dtype == np.uint8 and not self._regression:
            raise InputError("--scale does nothing here: a model gets these pixels from 0 to 1.")
        if len(y) and x.dtype.kind == "f":
            self._features.add(x.reshape(-1, 1 if kind == "image" and x.ndim == 3 else x.shape[-1]))
        if len(y) and self._regression:
            self._targets.add(y[:, None])
        return block

    def _in_two_passes(self, blocks: Iterable[Block]) -> Iterator[Block]:
        spool = Spool(self._scratch)
        parked = [(users, sizes, list(map(spool.add, splits))) for users, sizes, splits in blocks]
        again = (Block(users, sizes, list(map(spool.read, rows))) for users, sizes, rows in parked)
        yield from _transformed(again, self.describe(self._source.coding.schema(1)))


def _transformed(blocks: Iterable[Block], schema: Schema) -> Iterator[Block]:
    for block in blocks:
        yield block._replace(
            splits=[Samples(filled_and_scaled(x, schema), y) for x, y in block.splits]
        )


def _is_odd(moments: Moments) -> Array:
    return np.asarray((moments.size > LARGE) | (0 < moments.size.max() < TINY))


def _some(names: list[str]) -> str:
    return ", ".join(names[:SHOWN]) + f" and {len(names) - SHOWN} more" * (len(names) > SHOWN)
