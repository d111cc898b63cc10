"""What a dataset knows of each sample beside its features and its label.

Each array has one entry for each of a split's samples, with the users in order of id.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedpace.common.data.user_lists import Indices

HDF5_GROUP = "annotations"
ROW, GROUP, TIME, WEIGHT = "row", "group", "time", "weight"
"""A sample's row in its source; the number of the samples that stay on its side of any split,
which is negative if several users hold them; its rank in time from 0 to 1; and its weight."""
ID_PREFIX = "id:"
"""Before the name of a column of text."""

Annotations = dict[str, NDArray[Any]]

_NAMES = TypeAdapter(list[str], config={"cache_strings": False})


def write_annotations(file: Any, sizes: NDArray[np.int64], arrays: Annotations) -> None:
    """`sizes` has every user's number of samples in this file."""
    group = file.create_group(HDF5_GROUP)
    texts = [name for name in arrays if name.startswith(ID_PREFIX)]
    stored = {name: array for name, array in arrays.items() if name not in texts}
    # As JSON, and under numbers, since HDF5's own strings and names cannot hold every text.
    for number, name in enumerate(texts):
        text = _NAMES.dump_json([name, *arrays[name].tolist()])
        stored[f"{ID_PREFIX}{number}"] = np.frombuffer(text, np.uint8)
    for name, array in (stored | {"sizes": sizes}).items():
        group.create_dataset(name, data=array, fletcher32=bool(array.size))


class StoredAnnotations:
    """One file's annotations. Each array is read when it is first needed."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        self._group, self.names = group, set(group) - {"sizes"}
        self.sizes: NDArray[np.int64] = group["sizes"][()]
        self._starts = self.sizes.cumsum() - self.sizes
        self._arrays: Annotations = {}

    def rows(self, places: Indices) -> Indices:
        """Where those users' samples lie, end to end."""
        sizes = self.sizes[places]
        firsts = np.repeat(self._starts[places] - (sizes.cumsum() - sizes), sizes)
        return np.asarray(firsts + np.arange(len(firsts)))

    def get(self, name: str, places: Indices) -> NDArray[Any] | None:
        """One of the arrays of numbers, for those users."""
        if name not in self.names:
            return None
        if name not in self._arrays:
            self._arrays[name] = self._group[name][()]
        return self._arrays[name][self.rows(places)]

    def everything(self, places: Indices) -> Annotations:
        """All the arrays for those users, with the ids first and in their order."""
        found, rows = {}, self.rows(places)
        for number in range(sum(name.startswith(ID_PREFIX) for name in self.names)):
            name, *texts = _NAMES.validate_json(self._group[f"{ID_PREFIX}{number}"][()].tobytes())
            found[name] = np.array(texts, object)[rows]
        numbers = sorted(self.names & {ROW, GROUP, TIME, WEIGHT})
        return found | {name: self._group[name][()][rows] for name in numbers}

    def checksums(self, places: Indices) -> NDArray[np.uint64]:
        """For each of those users, of all that bears on training. It is 0 if nothing does."""
        sizes, sums = self.sizes[places], np.zeros(len(places), np.uint64)
        positions = self.rows(places) - np.repeat(self._starts[places], sizes)
        for salt, name in enumerate((GROUP, TIME, WEIGHT)):
            if (values := self.get(name, places)) is not None:
                bits = values.astype(np.float64).view(np.uint64)
                terms = scrambled(scrambled(3 * positions + salt) ^ bits)
                np.add.at(sums, np.repeat(np.arange(len(places)), sizes), terms)
        return sums


def scrambled(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's hash of each number. Runs depend on it, so it must never change."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))
