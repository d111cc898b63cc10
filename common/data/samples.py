"""Samples as a dataset stores them, for one user or for a block of users."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "test"]
SPLITS: tuple[Split, Split] = ("train", "test")
DIGEST_BYTES = 16


class Samples(NamedTuple):
    """The inputs and labels of some samples."""

    x: NDArray[Any]
    y: NDArray[Any]
    """Class numbers or yes/no labels as int32, or numbers as float32."""


def digest_of(splits: Iterable[Samples]) -> bytes:
    """Return the digest of one user's train and test samples.

    Runs have recorded it, so it must never change.
    """
    digest = hashlib.sha256()
    for x, y in splits:
        digest.update(b"%d;" % len(y))
        digest.update(x.data)
        digest.update(y.data)
    return digest.digest()[:DIGEST_BYTES]


def row_hashes(x: NDArray[Any]) -> NDArray[np.int64]:
    """Return a hash of each sample, which is comparable only within this process."""
    rows = np.ascontiguousarray(x).reshape(len(x), -1)
    row_bytes = rows.view(np.dtype((np.void, rows[0].nbytes)))[:, 0].tolist()
    return np.fromiter(map(hash, row_bytes), np.int64, len(x))


def row_ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the concatenation of `range(start, start + size)` for each start and size."""
    offsets = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return np.asarray(offsets + np.arange(len(offsets)))


class Block(NamedTuple):
    """The concatenated samples of several users.

    One call into NumPy costs more than a small user's samples do, so users are processed in blocks.
    """

    users: Sequence[str]
    sizes: NDArray[np.int64]
    """The numbers of samples, with a row for each user and a column for each split."""
    splits: Sequence[Samples]

    @classmethod
    def of(cls, users: Sequence[tuple[str, Samples, Samples]]) -> Self:
        """Build a block from each user's id, training samples and test samples."""
        names, *splits = zip(*users, strict=True)
        sizes = np.array([[len(y) for _, y in split] for split in splits], np.int64).T
        return cls(names, sizes, list(map(_joined, splits)))

    def owners(self, split: int) -> NDArray[np.intp]:
        """Return the index of each sample's user, for one split."""
        return np.repeat(np.arange(len(self.users)), self.sizes[:, split])

    def each(self) -> Iterator[tuple[str, Samples, Samples]]:
        """Yield each user's id, training samples and test samples."""
        train, test = map(_cut, self.splits, self.sizes.T)
        return zip(self.users, train, test, strict=True)


def _joined(parts: Sequence[Samples]) -> Samples:
    """Concatenate samples, ignoring empty parts, which may have any shape and type."""
    non_empty = [part for part in parts if len(part.y)] or parts[:1]
    return (
        Samples(*map(np.concatenate, zip(*non_empty, strict=True)))
        if non_empty[1:]
        else non_empty[0]
    )


def _cut(samples: Samples, sizes: NDArray[np.int64]) -> Iterator[Samples]:
    x, y = samples
    return (Samples(x[a:b], y[a:b]) for a, b in pairwise([0, *sizes.cumsum().tolist()]))
