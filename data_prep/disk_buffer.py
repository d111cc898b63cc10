"""A buffer of samples on disk, for the steps that need all of them at once."""

import tempfile
import weakref
from pathlib import Path

import numpy as np

from fedpace.common.data.samples import Samples
from fedpace.data_prep.source import Array

ROWS_PER_MAPPING = 256


class DiskBuffer:
    """A temporary file of samples, with rows numbered as they come. Only labels stay in memory."""

    def __init__(self, folder: Path) -> None:
        # It has no name, so it goes however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._labels = bytearray()
        self._empty = Samples(np.empty(0), np.empty(0, np.int32))
        self._mapped, self._rows_read = np.empty(0), 0

    @property
    def labels(self) -> Array:
        """The labels of all rows."""
        return np.frombuffer(self._labels, self._empty.y.dtype).reshape(
            -1, *self._empty.y.shape[1:]
        )

    def add(self, samples: Samples) -> Array:
        """Append samples, and return their row numbers."""
        start = len(self.labels)
        if len(samples.y) or not start:
            self._empty = Samples(samples.x[:0].copy(), samples.y[:0].copy())
        data = memoryview(samples.x.tobytes())
        while data:
            data = data[self._file.write(data) :]
        self._labels += samples.y.tobytes()
        return np.arange(start, len(self.labels))

    def read(self, rows: Array) -> Samples:
        """Return the samples at those rows."""
        if not len(rows):
            return self._empty
        # Remapped every so often, so that the pages read do not add up in this process.
        if len(self._mapped) < len(labels := self.labels) or self._rows_read > ROWS_PER_MAPPING:
            shape = (len(labels), *self._empty.x.shape[1:])
            self._mapped = np.asarray(np.memmap(self._file, self._empty.x.dtype, "r", shape=shape))
            self._rows_read = 0
        self._rows_read += len(rows)
        return Samples(self._mapped[rows], labels[rows])
