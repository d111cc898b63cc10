"""Reading a site's dataset as a run sees it: in an agreed schema, and under the site's name."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import override

from fedpace.common.data.agreement import (
    SchemaMoments,
    is_table,
    key_of,
    label_positions,
    misfits,
    number_of_targets,
    position_of,
)
from fedpace.common.data.annotations import RAW, RAW_FEATURES, WEIGHT
from fedpace.common.data.dataset import Dataset, DatasetStats
from fedpace.common.data.moments import Moments, filled_and_scaled
from fedpace.common.data.samples import Samples, Split
from fedpace.common.data.schema import NO_LABEL, Column, Schema
from fedpace.common.data.spellings import number_name
from fedpace.common.data.user_lists import Indices
from fedpace.common.errors import InputError

Array = NDArray[Any]


class View(BaseModel):
    """How a run sees one node's dataset."""

    model_config = ConfigDict(frozen=True)

    agreed: Schema | None = None
    """The run's schema, if the dataset's own is another."""
    prefix: str = Field(default="", max_length=256)
    """What goes before each user's id, to keep it apart from another site's."""

    @classmethod
    def of(cls, agreed: Schema | None, prefix: str) -> Self | None:
        """Return the view, or None if it would change nothing."""
        return cls(agreed=agreed, prefix=prefix) if agreed or prefix else None

    def users(self, own: list[str]) -> list[str]:
        """Return a dataset's users as the run knows them."""
        return [self.prefix + user for user in own] if self.prefix else own


class DatasetView(Dataset):
    """A dataset whose samples are converted as they are read. It shares the open files."""

    def __init__(self, base: Dataset, view: View) -> None:
        vars(self).update({name: value for name, value in vars(base).items() if name != "users"})
        self._base, self._view, self.schema = base, view, view.agreed or base.schema
        self.own_schema = base.schema
        if clashes := list(misfits(self.schema, base.schema)):
            raise InputError(f"The data does not fit the run's schema: {'; '.join(clashes)}.")
        self._classes = np.array(label_positions(base.schema, self.schema), np.int32)
        self._converts = any(
            getattr(self.schema, name) != getattr(base.schema, name)
            for name in ("columns", "fill", "scaling")
        )

    @cached_property
    @override
    def users(self) -> list[str]:
        return self._view.users(self._base.users)

    @override
    def own_id(self, user: str) -> str:
        return user.removeprefix(self._view.prefix)

    @override
    def __contains__(self, user: str) -> bool:
        return self.own_id(user) in self._base

    @override
    def stored(self, user: str, split: Split) -> Samples:
        x, y = self.raw(user, split) if self._converts else self._relabelled(user, split)
        if self._converts:
            x = filled_and_scaled(x, self.schema)
            # Without statistics there is no mean, and what the schema lacks counts as no value.
            x = x if self.schema.fill else np.nan_to_num(x)
        return Samples(x, y)

    @override
    def statistics(self, indices: Indices) -> DatasetStats:
        found = self._base.statistics(indices)
        return (
            found if self.schema.label_shape else found._replace(labels=self._labels(found.labels))
        )

    @override
    def texts(self, user: str, split: Split) -> dict[str, list[str]]:
        own = {name.casefold(): t for name, t in self._base.texts(self.own_id(user), split).items()}
        return {column.name: own[key_of(column)] for column in self.schema.text_columns}

    @override
    def annotation(self, name: str, indices: Indices, split: Split = "train") -> Array | None:
        found = self._base.annotation(name, indices, split)
        if name != WEIGHT or found is None:
            return found
        return np.asarray(found * np.float32(self.own_schema.weight_unit / self.schema.weight_unit))

    def raw(self, user: str, split: Split) -> Samples:
        """Return a user's samples in the schema's features, unscaled and with NaN for gaps."""
        (x, y), own = self._relabelled(user, split), self.own_schema
        if own.scaling:
            x = _unscaled(x, own)
        if len(y) and (features := self.origin.get(RAW_FEATURES)):
            x = x.astype(np.float32)
            x[..., features] = self.annotation(RAW, self.indices_of([user]), split)
        if not (is_table(own) and is_table(self.schema)):
            return Samples(x, y)
        ends = np.cumsum([column.width for column in own.columns])
        parts = zip(own.columns, np.split(x.astype(np.float32), ends[:-1], axis=1), strict=True)
        by_key = {key_of(column): (column, values) for column, values in parts}
        return Samples(np.hstack([_recoded(*by_key[key_of(c)], c) for c in self.schema.columns]), y)

    def raw_training(self, indices: Indices) -> Iterator[Samples]:
        """Yield those users' raw training samples."""
        return (self.raw(self.users[index], "train") for index in indices.tolist())

    def moments(self, indices: Indices) -> SchemaMoments:
        """Return the moments of those users' raw training samples."""
        channels = self.schema.channels, number_of_targets(self.schema), 1
        found = SchemaMoments._make(map(Moments, channels))
        for x, y in self.raw_training(indices):
            if len(y) and x.dtype.kind == "f":
                found.features.add(x.reshape(-1, self.schema.channels))
            if len(y) and self.schema.has_float_labels:
                found.targets.add(y.reshape(len(y), -1))
        if (weights := self._base.annotation(WEIGHT, indices)) is not None:
            found.weights.add(weights[:, None].astype(float) * self.own_schema.weight_unit)
        return found

    def _relabelled(self, user: str, split: Split) -> Samples:
        x, y = self._base.stored(self.own_id(user), split)
        return Samples(x, self._labels(y))

    def _labels(self, y: Array) -> Array:
        schema = self.schema
        if not schema.has_several_labels:
            return (
                y
                if schema.task == "regression"
                else np.append(self._classes, np.int32(NO_LABEL))[y]
            )
        # A label that the site never lists does not apply, but one without a column is unknown.
        other = 0 if self.own_schema.label_column else NO_LABEL
        labels = np.full(
            (len(y), schema.classes), np.nan if y.dtype.kind == "f" else other, y.dtype
        )
        labels[:, self._classes] = y
        # Where a sample's class is known, it is none of those that only other sites have.
        for span in (span for target, span in schema.label_spans if target.categories):
            is_known = (labels[:, span] == 1).any(axis=1, keepdims=True)
            labels[:, span] = np.where(is_known, labels[:, span] == 1, np.nan)
        return labels


def _unscaled(x: Array, schema: Schema) -> Array:
    """Undo the scaling. Whole numbers come back exactly, so that codes and flags stay what they
    were."""
    assert schema.scaling
    values = schema.scaling.undo(x)
    error = 2e-7 * np.abs(values - np.array(schema.scaling.mean))
    whole = np.rint(values)
    return np.where(np.abs(values - whole) <= error, whole, values).astype(np.float32)


def _recoded(own: Column, values: Array, agreed: Column) -> Array:
    """Return one column's features as those of the agreed column."""
    if not (own.categories or agreed.categories):
        return (
            values
            if agreed.gap_code is None
            else np.where(values == agreed.gap_code, np.nan, values)
        )
    if not agreed.categories:
        raise InputError(
            f"The column {own.name!r} holds categories here, and the run takes it for numbers. "
            "Correct it, or name it in --skip-columns at every site."
        )
    is_known = ~np.isnan(values).any(axis=1)
    if own.categories:
        names, codes = list(own.categories), values.argmax(axis=1)
        is_known &= values.max(axis=1, initial=0) == 1
    else:
        numbers, codes = np.unique(np.where(is_known, values[:, 0], np.inf), return_inverse=True)
        names = [number_name(float(str(number))) for number in numbers]
    places = [position_of(name, agreed.categories) for name in names]
    positions = np.array([-1 if place is None else place for place in places], np.intp)[codes]
    if not own.categories and (is_known & (positions < 0)).any():
        raise InputError(
            f"The column {own.name!r} holds numbers here, and categories at another site. Give "
            "its values one form, and name it in --category-columns at every site."
        )
    one_hot = (positions[:, None] == np.arange(len(agreed.categories))).astype(np.float32)
    one_hot[~is_known | (positions < 0)] = np.nan
    return np.asarray(one_hot)
