"""The order in which a user's samples are seen."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data.samples import Samples

EVALUATION_BATCH = 128
# One call scores this much, since a call costs more than a small user's batch does.
BUNDLE_BYTES = 2**21
# One batch of fewer samples spoils the statistics that BatchNorm has gathered from the others.
SHORT_BATCH = 8


class WeightedSamples(NamedTuple):
    """Samples whose losses are each multiplied by a weight."""

    x: NDArray[Any]
    y: NDArray[Any]
    weights: NDArray[np.float32]


TrainingSamples = Samples | WeightedSamples


def rows_of(samples: TrainingSamples, rows: Any) -> TrainingSamples:
    return type(samples)(*(part[rows] for part in samples))


def joined(parts: Sequence[TrainingSamples]) -> TrainingSamples:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def last_batch(samples: int, batch_size: int, fills: bool) -> int:
    """The size of an epoch's last batch."""
    left = (samples - 1) % batch_size + 1
    return min(batch_size, samples) if fills and left < SHORT_BATCH else left


class BatchOrder:
    """Endless shuffled epochs, the same however they are taken. A short last batch is kept, and
    if it `fills`, a very short one is filled up from the start of its epoch."""

    def __init__(
        self, samples: int, batch_size: int, rng: np.random.Generator, fills: bool = False
    ) -> None:
        self._samples, self._rng = samples, rng
        self._epoch_sizes = np.diff([*range(0, samples, batch_size), samples])
        self._epoch_sizes[-1:] = last_batch(samples, batch_size, fills)
        self._indices = self._sizes = np.empty(0, np.int64)

    def take(self, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The next steps' sample indices, end to end, and each step's batch size."""
        epochs = max(0, -((len(self._sizes) - steps) // len(self._epoch_sizes)))
        shuffles = [self._rng.permutation(self._samples) for _ in range(epochs)]
        if epochs and (length := self._epoch_sizes.sum()) > self._samples:
            shuffles = [np.resize(shuffle, length) for shuffle in shuffles]
        indices = np.concatenate([self._indices, *shuffles])
        sizes = np.concatenate([self._sizes, np.tile(self._epoch_sizes, epochs)])
        taken = sizes[:steps].sum()
        self._indices, self._sizes = indices[taken:], sizes[steps:]
        return indices[:taken], sizes[:steps]


def padded(
    indices: NDArray[np.int64], sizes: NDArray[np.int64], steps: int, rows: int
) -> NDArray[np.int32]:
    """Batches as the lines of a table, filled up with -1."""
    table = np.full((steps, rows), -1, np.int32)
    table[: len(sizes)][np.arange(rows) < sizes[:, None]] = indices
    return table


class Stock(NamedTuple):
    """Several users' training samples end to end, here or on a device."""

    arrays: tuple[Any, ...]
    """x, y and any weights."""
    spans: dict[str, range]

    @classmethod
    def of(cls, users: list[tuple[str, TrainingSamples]], start: int = 0) -> "Stock":
        bounds = pairwise(accumulate((len(samples.y) for _, samples in users), initial=start))
        spans = {user: range(*span) for (user, _), span in zip(users, bounds, strict=True)}
        return cls(tuple(joined([samples for _, samples in users])), spans)


class Bundle(NamedTuple):
    """Several users' samples end to end, cut into batches that never mix two of them."""

    samples: Samples
    bounds: NDArray[np.int32]
    sizes: list[int]


def bundles(users: Iterable[Samples]) -> Iterator[Bundle]:
    group, size = [], 0
    for samples in users:
        group.append(samples)
        size += samples.x.nbytes
        if size >= BUNDLE_BYTES:
            yield _bundle(group)
            group, size = [], 0
    if group:
        yield _bundle(group)


def _bundle(users: list[Samples]) -> Bundle:
    sizes = [len(samples.y) for samples in users]
    batches = [min(EVALUATION_BATCH, n - i) for n in sizes for i in range(0, n, EVALUATION_BATCH)]
    joined = Samples(*(np.concatenate(parts) for parts in zip(*users, strict=True)))
    return Bundle(joined, np.cumsum([0, *batches], dtype=np.int32), sizes)
