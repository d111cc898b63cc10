"""Filling missing values and scaling, with statistics from the training samples alone."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.moments import (
    Moments,
    filled_and_scaled,
    unfilled_features,
    unscaled_features,
)
from fedpace.common.data.samples import Block, Samples
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, short_list
from fedpace.data_prep.disk_buffer import DiskBuffer
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, Source

# Plain SGD at ordinary rates overshoots on values much larger than 1, and crawls on tiny ones.
LARGE, TINY = 10, 0.01
MAX_DEVIATIONS = 2 * LARGE


class Standardiser:
    """The last step of a conversion, which fills missing values and scales.

    Without --scale, tables are always scaled, other data of the user's if its values are far from 1
    in size, and LEAF's and TFF's formats never.
    """

    def __init__(self, source: Source, options: PrepareOptions, scratch: Path) -> None:
        self._source, self._options, self._scratch = source, options, scratch
        self._is_asked = options.scale == "standard"
        self.is_automatic = options.scale is None and bool(source.rows and source.labels)
        self._regression = bool(source.labels and source.labels.task in ("regression", "multitask"))
        self._features, self._targets = Moments(), Moments()

    def blocks(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Measure the blocks, and return them filled and scaled where that is needed."""
        if like := self._options.like_schema:
            return map(self._measure, _transformed(blocks, like))
        measured = map(self._measure, blocks)
        may_scale = self._is_asked or (self.is_automatic and self._source.encoder.kind != "image")
        return self._in_two_passes(measured) if may_scale or self._source.has_missing else measured

    def describe(self, schema: Schema) -> Schema:
        """Return the schema with the fill values and scalings. Call it after the last block."""
        fields: dict[str, Any] = {}
        features, columns, is_id = self._features, self._source.columns, self._is_id
        is_image = schema.kind == "image"
        if features.rows and not is_image and (columns or self._source.has_missing):
            fields["fill"] = tuple(np.where(is_id, 0, features.mean).tolist())
        if self._scales(features, is_id) and (self._is_asked or not is_image) and not is_id.all():
            excluded = is_id | unscaled_features(schema.kind, columns, ())
            fields["scaling"] = features.scaling(excluded, bounds=not is_image)
        # Numbers of different sizes would not count alike in one loss.
        is_needed = self.is_automatic and len(self._targets.mean) > 1
        if (is_needed or self._scales(self._targets)) and not schema.is_one_hot.all():
            fields["target_scaling"] = self._targets.target_scaling(schema.is_one_hot)
        return schema.model_copy(update=fields)

    def altered_features(self, schema: Schema) -> list[int]:
        """Return the features whose values cannot be told from the stored ones, since some were
        filled in or clipped."""
        rows = self._source.rows
        if not rows or schema.kind in ("image", "text"):
            return []
        altered = set(schema.scaling.bounded if schema.scaling else ())
        if self._source.has_missing:
            has_gaps = np.isnan(rows.x).reshape(-1, schema.channels).any(axis=0)
            altered |= set(np.flatnonzero(has_gaps).tolist())
        return sorted(altered)

    def check_fit(self, like: Schema) -> None:
        """Refuse another site's scaling if it does not suit the samples that were read."""
        sizes = np.where(self._is_id, 0, self._features.size)
        if like.scaling and self._features.rows and sizes.max() > MAX_DEVIATIONS:
            raise InputError(
                f"By the scaling of --like, {self._names(like)[sizes.argmax()]} is about "
                f"{sizes.max():,.0f} standard deviations from its mean here, and would swamp the "
                "other features. Check that both sites use one unit. If they do, prepare this "
                "site first and the other with --like."
            )

    def report(self, schema: Schema) -> None:
        """Say what was filled and scaled, and warn of unscaled values far from 1 in size."""
        if self._options.like_schema:
            return
        features, names = self._features, self._names(schema)
        if features.rows and (unknown := [names[i] for i in np.flatnonzero(features.count == 0)]):
            note(f"No training row has a value for {short_list(unknown, 4)}, so 0 is filled in.")
        scaled = ["features"] * bool(schema.scaling) + ["label"] * bool(schema.target_scaling)
        if self.is_automatic and scaled:
            note(
                f"The {' and the '.join(scaled)} {'are' if schema.scaling else 'is'} scaled to a "
                "mean of 0 and a standard deviation of 1. --scale none keeps the values."
            )
        if (
            self.is_automatic
            or self._options.scale
            or "scale" not in self._source.encoder.supported
        ):
            return
        found = [
            f"{name} (about {size:.3g})"
            for moments, titles in (
                (features, names),
                (self._targets, ["the label"] * len(self._targets.mean)),
            )
            for name, size, is_bad in zip(
                titles, moments.size, _is_badly_scaled(moments), strict=True
            )
            if is_bad
        ]
        if found:
            warn(
                "This format keeps its values, and some are far from 1 in size: "
                f"{short_list(found, 4)}. "
                "Add --scale standard if they are measurements, or --scale none if they are ids."
            )

    @property
    def _is_id(self) -> Array:
        like = self._options.like_schema
        source = like or self._source
        return unfilled_features(source.columns, source.id_ranges)

    def _scales(self, moments: Moments, excluded: Array | bool = False) -> bool:
        is_needed = (
            self._source.columns or (_is_badly_scaled(moments) & np.logical_not(excluded)).any()
        )
        return bool(moments.rows and (self._is_asked or (self.is_automatic and is_needed)))

    def _names(self, schema: Schema) -> list[str]:
        if len(names := schema.feature_names) == len(self._features.mean):
            return names
        noun = "feature" if schema.kind == "vector" else "channel"
        return [f"{noun} {index + 1}" for index in range(len(self._features.mean))]

    def _measure(self, block: Block) -> Block:
        (x, y), kind = block.splits[0], self._source.encoder.kind
        if self._is_asked and kind == "image" and x.dtype == np.uint8 and not self._regression:
            raise InputError(
                "--scale does nothing here, as a model gets these pixels from 0 to 1. Remove it."
            )
        if len(y) and x.dtype.kind == "f":
            self._features.add(x.reshape(-1, 1 if kind == "image" and x.ndim == 3 else x.shape[-1]))
        if len(y) and self._regression:
            self._targets.add(y.reshape(len(y), -1))
        return block

    def _in_two_passes(self, blocks: Iterable[Block]) -> Iterator[Block]:
        buffer = DiskBuffer(self._scratch)
        spilled = [(users, sizes, list(map(buffer.add, splits))) for users, sizes, splits in blocks]
        again = (
            Block(users, sizes, list(map(buffer.read, rows))) for users, sizes, rows in spilled
        )
        yield from _transformed(again, self.describe(self._source.encoder.schema(1)))


def _transformed(blocks: Iterable[Block], schema: Schema) -> Iterator[Block]:
    for block in blocks:
        yield block._replace(
            splits=[Samples(filled_and_scaled(x, schema), y) for x, y in block.splits]
        )


def _is_badly_scaled(moments: Moments) -> Array:
    return np.asarray((moments.size > LARGE) | (0 < moments.size.max() < TINY))
