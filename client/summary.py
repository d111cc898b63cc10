"""A site's summary of its training samples, for `fedpace statistics`."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.moments import Moments
from fedpace.common.data.schema import NO_LABEL
from fedpace.common.data.summaries import Described, described_columns, without_small
from fedpace.common.data.user_lists import Indices
from fedpace.common.data.views import DatasetView
from fedpace.common.protocol.statistics import ColumnSummary, DataSummary

# A mean, a deviation and a total give away the counts of this many values.
FEW_VALUES = 3


class Tally:
    """One column's counts and moments."""

    def __init__(self, column: Described, edges: list[float]) -> None:
        self._column, self._edges, self._moments = column, edges, Moments()
        self._values = Counter[float]()
        self.counts = np.zeros(1 + (len(column.categories) or len(edges) + 1), np.int64)
        """The rows with a gap, and then those in each category or bin."""

    def add(self, x: NDArray[Any], y: NDArray[Any]) -> None:
        """Count one user's raw samples."""
        _, categories, span, is_label = self._column
        values = (y.reshape(len(y), -1) if is_label else x)[:, span].astype(np.float64)
        is_class_number = is_label and y.dtype.kind != "f"
        if is_class_number:
            values[values == NO_LABEL] = np.nan
        known = values[~np.isnan(values).any(axis=1)]
        if categories:
            cells = known[:, 0].astype(int) if is_class_number else known.argmax(axis=1)
        else:
            cells = np.searchsorted(self._edges, known[:, 0], "right")
            self._moments.add(known)
            if len(self._values) <= FEW_VALUES:
                self._values.update(known[:, 0].tolist())
        self.counts += np.r_[
            len(y) - len(known), np.bincount(cells, minlength=len(self.counts) - 1)
        ]

    def summary(self, least: int, with_counts: bool) -> ColumnSummary:
        """Return the figures that have enough rows behind them."""
        gaps, *cells = without_small(self.counts.tolist(), least)
        found: dict[str, Any] = {"gaps": gaps, "cells": cells} if with_counts else {}
        tells_counts = (
            len(self._values) <= FEW_VALUES and min(self._values.values(), default=0) < least
        )
        if self._moments.rows >= least and not tells_counts:
            found |= {"mean": float(self._moments.mean[0]), "std": float(self._moments.std[0])}
        return ColumnSummary(**found)


def tallies(dataset: DatasetView, indices: Indices, edges: list[list[float]] | None) -> list[Tally]:
    """Return the tallies of those users' training samples, with the label's last."""
    columns = described_columns(dataset.schema)
    found = list(map(Tally, columns, edges or [[]] * len(columns)))
    for x, y in dataset.raw_training(indices):
        for tally in found if len(y) else []:
            tally.add(x, y)
    return found


def summarise(found: list[Tally], least: int, with_counts: bool) -> DataSummary:
    """Return what a site may tell of its tallies."""
    if (rows := int(found[-1].counts.sum())) < least:
        return DataSummary(columns=[ColumnSummary()] * len(found))
    return DataSummary(rows=rows, columns=[tally.summary(least, with_counts) for tally in found])
