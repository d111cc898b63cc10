"""Reading the packed layout: all of a split's samples in one array, with an index of users.

The index has each user's digest, so that a run starts without reading any sample. A checksum then
shows, whenever a user is read, that its samples are still those of the digest.
"""

import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data import user_lists
from fedpace.common.data.samples import SPLITS, Block, Samples, Split, row_ranges
from fedpace.common.data.user_lists import Indices

GROUP, SEAL_ATTRIBUTE, CHECKSUM_ATTRIBUTE = "packed", "fedpace_seal", "crc32"
ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), ("crc32", "<u4")])
BLOCK_BYTES = 2**22


def pair_checksum(*arrays: NDArray[Any]) -> str:
    """Return the hash of the users, their digests and both indexes, which both files store."""
    seal = hashlib.sha256()
    for array in arrays:
        seal.update(array.tobytes())
    return seal.hexdigest()


class _Directory(NamedTuple):
    """The users of a packed dataset, with their digests and their index entries in each split."""

    users: list[str]
    digests: NDArray[np.uint8]
    entries: dict[Split, NDArray[Any]]


class PackedReader:
    """A reader of the packed layout. It raises ValueError for a damaged file."""

    def __init__(self, files: Mapping[Split, Any], feature: str) -> None:
        self._groups = {split: file[GROUP] for split, file in files.items()}
        self._arrays = {s: (group[feature], group["label"]) for s, group in self._groups.items()}
        self._seals = {file.attrs[SEAL_ATTRIBUTE] for file in files.values()}

    def users(self) -> list[str]:
        """Return the sorted user ids."""
        return self._directory.users

    @property
    def digests(self) -> NDArray[np.uint8]:
        """The digest of each user's samples."""
        return self._directory.digests

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The numbers of samples, with a row for each user and a column for each split."""
        return np.stack([self._directory.entries[split]["size"] for split in SPLITS], axis=1)

    def has_user(self, user: str) -> bool:
        """Return whether the dataset has that user."""
        return user_lists.index_of(self.users(), user) is not None

    def stored(self, user: str, split: Split) -> Samples | None:
        """Return a user's samples after verifying their checksum, or None for an unknown user."""
        if (index := user_lists.index_of(self.users(), user)) is None:
            return None
        start, size, checksum = self._directory.entries[split][index].item()
        x, y = self._rows(split, start, size)
        if size and zlib.crc32(y.data, zlib.crc32(x.data)) != checksum:
            raise ValueError(f"the samples of {user!r} have changed since they were packed")
        return Samples(x, y)

    def training_labels(self, indices: Indices) -> NDArray[Any]:
        """Return those users' training labels, concatenated."""
        entries = self._directory.entries["train"][indices]
        rows = row_ranges(entries["start"], entries["size"])
        return np.asarray(self._arrays["train"][1][()][rows])

    def blocks(self) -> Iterator[tuple[Indices, Block]]:
        """Yield blocks of users in file order, and verify the files' checksums at the end."""
        users, train, test = self.users(), *self._directory.entries.values()
        order, sizes = np.argsort(train["start"] + test["start"]), self.sizes
        arrays = [array for split in SPLITS for array in self._arrays[split]]
        row_bytes = max(array.dtype.itemsize * math.prod(array.shape[1:]) for array in arrays)
        ends, checksums = sizes[order].sum(axis=1).cumsum() * row_bytes, [0] * len(arrays)
        for indices in np.split(order, 1 + np.flatnonzero(np.diff(ends // BLOCK_BYTES))):
            splits = [
                self._rows(split, entries["start"].min(), entries["size"].sum())
                for split, entries in zip(SPLITS, (train[indices], test[indices]), strict=True)
            ]
            checksums = list(map(zlib.crc32, (a.data for each in splits for a in each), checksums))
            yield (
                indices,
                Block([users[index] for index in indices.tolist()], sizes[indices], splits),
            )
        if checksums != [array.attrs[CHECKSUM_ATTRIBUTE] for array in arrays]:
            raise ValueError("samples have changed since they were packed")

    def _rows(self, split: Split, start: int, size: int) -> Samples:
        x, y = self._arrays[split]
        return Samples(x[start : start + size], y[start : start + size])

    @cached_property
    def _directory(self) -> _Directory:
        users, digests = (self._groups["train"][name][()] for name in ("users", "digests"))
        entries = {split: group["index"][()] for split, group in self._groups.items()}
        if self._seals != {pair_checksum(users, digests, *entries.values())}:
            raise ValueError("their index is damaged, or they are of different datasets")
        for split, arrays in self._arrays.items():
            if set(map(len, arrays)) != {entries[split]["size"].sum()}:
                raise ValueError(f"the number of {split} samples has changed")
        return _Directory(user_lists.from_array(users), digests, entries)
