"""Annotations: what a dataset stores about each sample besides its features and its label.

Each array has one entry for each of a split's samples, with the users in order of id.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import row_ranges
from fedpace.common.data.texts import TEXT_PREFIX, read_texts, text_arrays
from fedpace.common.data.user_lists import STRINGS, Indices

HDF5_GROUP = "annotations"
ROW, GROUP, TIME, WEIGHT = "row", "group", "time", "weight"
"""The numeric annotations: a sample's row in its source; the number of the group that no split may
divide, which is negative if several users hold it; its rank in time from 0 to 1; and its weight."""
RAW, RAW_FEATURES = "raw", "raw_features"
"""The source's values of the features that were filled in or clipped, with NaN for a missing one,
and the key in a dataset's origin that lists those features."""
ID_PREFIX = "id:"
"""The prefix of annotations that are columns of text."""

Annotations = dict[str, NDArray[Any]]


def write_annotations(file: Any, sizes: NDArray[np.int64], arrays: Annotations) -> None:
    """Write one split's annotations to its HDF5 file.

    `sizes` has every user's number of samples.
    """
    group = file.create_group(HDF5_GROUP)
    texts = [name for name in arrays if name.startswith(ID_PREFIX)]
    stored = {name: array for name, array in arrays.items() if name not in texts}
    # As JSON, and under numbers, since HDF5's own strings and names cannot hold every text.
    for index, name in enumerate(texts):
        text = STRINGS.dump_json([name, *arrays[name].tolist()])
        stored[f"{ID_PREFIX}{index}"] = np.frombuffer(text, np.uint8)
    for name in [name for name in arrays if name.startswith(TEXT_PREFIX)]:
        stored |= text_arrays(name, arrays[name])
    for name, array in (stored | {"sizes": sizes}).items():
        # Small chunks, since a text is read with its user alone.
        chunks = (min(len(array), 4096),) if TEXT_PREFIX in name and array.size else None
        group.create_dataset(name, data=array, fletcher32=bool(array.size), chunks=chunks)


class StoredAnnotations:
    """The annotations in one HDF5 file, each read when it is first needed."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        self._group, self.names = group, set(group) - {"sizes"}
        self.sizes: NDArray[np.int64] = group["sizes"][()]
        self._starts = self.sizes.cumsum() - self.sizes
        self._arrays: Annotations = {}

    def rows(self, indices: Indices) -> Indices:
        """Return the rows of those users' samples, concatenated."""
        return row_ranges(self._starts[indices], self.sizes[indices])

    def get(self, name: str, indices: Indices) -> NDArray[Any] | None:
        """Return one numeric annotation for those users, or None if the file lacks it."""
        if name not in self.names:
            return None
        if name not in self._arrays:
            self._arrays[name] = self._group[name][()]
        return self._arrays[name][self.rows(indices)]

    def texts(self, column: int, index: int) -> list[str]:
        """Return one user's texts in the text column of that number."""
        span = self._starts[index], self.sizes[index]
        return read_texts(self._group, f"{TEXT_PREFIX}{column}", *span)

    def read_all(self, indices: Indices) -> Annotations:
        """Return all annotations for those users, with the id columns first and in their order."""
        found, rows = {}, self.rows(indices)
        for index in range(sum(name.startswith(ID_PREFIX) for name in self.names)):
            name, *texts = STRINGS.validate_json(self._group[f"{ID_PREFIX}{index}"][()].tobytes())
            found[name] = np.array(texts, object)[rows]
        for column in range(sum(name.startswith(TEXT_PREFIX) for name in self.names)):
            texts = [text for index in indices for text in self.texts(column, index)]
            found[f"{TEXT_PREFIX}{column}"] = np.array(texts, object)
        numbers = sorted(self.names & {ROW, GROUP, TIME, WEIGHT, RAW})
        return found | {name: self._group[name][()][rows] for name in numbers}

    def checksums(self, indices: Indices) -> NDArray[np.uint64]:
        """Return each user's checksum of the annotations that affect training, or 0 without any."""
        sizes, sums = self.sizes[indices], np.zeros(len(indices), np.uint64)
        positions = self.rows(indices) - np.repeat(self._starts[indices], sizes)
        for salt, name in enumerate((GROUP, TIME, WEIGHT)):
            if (values := self.get(name, indices)) is not None:
                bits = values.astype(np.float64).view(np.uint64)
                terms = splitmix64(splitmix64(3 * positions + salt) ^ bits)
                np.add.at(sums, np.repeat(np.arange(len(indices)), sizes), terms)
        return sums


def splitmix64(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash of each number. Runs depend on it, so it must never change."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))
