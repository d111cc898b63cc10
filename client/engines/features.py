"""A frozen prefix's output for each sample, which is computed once and kept on the node's disk."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.console import warn
from fedpace.common.environment import cache_folder

CACHE_BYTES = 2**31
# One entry has the features of so many consecutive samples, which are computed in such batches.
ENTRY_ROWS, BATCH_ROWS = 256, 32
_FAILURES = OSError, sqlite3.Error


class FeatureCache:
    """Arrays by key, in SQLite, so that any number of processes may share them and be killed. The
    oldest go first. It only saves time: what it lacks is computed again, to the same bytes."""

    def __init__(self, folder: Path, limit: int = CACHE_BYTES) -> None:
        import diskcache

        # Features tell much about their samples, so only their owner may read them.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # With every value inside the database, a killed process leaves no file behind.
        self._store = diskcache.Cache(folder, size_limit=limit, disk_min_file_size=2**40)
        self._failures = (*_FAILURES, diskcache.Timeout)

    def get(self, key: str, compute: Callable[[], NDArray[np.float32]]) -> NDArray[np.float32]:
        """Return the flat array under a key, and compute and store it if it is missing or
        damaged."""
        with suppress(*self._failures):
            stored = self._store.get(key)
            if stored and zlib.crc32(stored[4:]) == int.from_bytes(stored[:4]):
                return np.frombuffer(stored[4:], np.float32)
        data = (array := compute().ravel()).tobytes()
        with suppress(*self._failures):
            self._store.set(key, zlib.crc32(data).to_bytes(4) + data)
        return array


@cache
def _shared_cache(folder: Path) -> FeatureCache | None:
    try:
        return FeatureCache(folder)
    except _FAILURES as error:
        warn(
            f"Cannot keep the frozen layers' output in {folder} ({error}), so each run computes it "
            "again. Delete that folder, or set FEDPACE_CACHE to another."
        )
        return None


class PrefixFeatures:
    """A frozen prefix as a function of one user's samples."""

    def __init__(
        self, batch: Callable[[NDArray[Any]], NDArray[np.float32]], size: int, identity: str
    ) -> None:
        """`identity` covers all that the bytes of the features depend on, besides the samples."""
        self._batch, self._size, self._identity = batch, size, identity.encode()

    def __call__(self, x: NDArray[Any]) -> NDArray[np.float32]:
        """Return the samples' features."""
        features, store = (
            np.empty((len(x), self._size), np.float32),
            _shared_cache(cache_folder() / "features"),
        )
        for start in range(0, len(x), ENTRY_ROWS):
            rows = np.ascontiguousarray(x[start : start + ENTRY_ROWS])
            key, compute = (
                hashlib.sha256(self._identity + rows.tobytes()).hexdigest(),
                partial(self._computed, rows),
            )
            found = store.get(key, compute) if store else compute()
            features[start : start + ENTRY_ROWS] = found.reshape(len(rows), -1)
        return features

    def _computed(self, x: NDArray[Any]) -> NDArray[np.float32]:
        # Texts of like lengths go together, since a batch is as long as its longest.
        order = np.argsort((x.reshape(len(x), -1) >= 0).sum(axis=1), kind="stable")
        features = np.empty((len(x), self._size), np.float32)
        for rows in np.array_split(order, -(-len(x) // BATCH_ROWS)):
            features[rows] = self._batch(x[rows])
        return features
