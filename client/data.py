"""A node's samples: reading them, and the order in which they are seen."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedpace.client.sample_cache import stored_samples
from fedpace.common.data.annotations import WEIGHT
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.data.user_lists import among, from_bits
from fedpace.common.data.validation import held_out
from fedpace.common.privacy.noise import RandomSource
from fedpace.common.protocol.training import PooledSample, TrainRequest

EVALUATION_BATCH = 128
# One call scores this much, since a call costs more than a small user's batch does.
BUNDLE_BYTES = 2**21
# One batch of fewer samples spoils the statistics that BatchNorm has gathered from the others.
SHORT_BATCH = 8
ALIGNMENT = 64

# Drawing a mask again would cost as much as a small model's step.
_held_out = lru_cache(maxsize=4096)(held_out)


class WeightedSamples(NamedTuple):
    """Samples whose losses are each multiplied by a weight."""

    x: NDArray[Any]
    y: NDArray[Any]
    weights: NDArray[np.float32]


TrainingSamples = Samples | WeightedSamples


def rows_of(samples: TrainingSamples, rows: Any) -> TrainingSamples:
    """Return those rows of the samples."""
    return type(samples)(*(part[rows] for part in samples))


def joined(parts: Sequence[TrainingSamples]) -> TrainingSamples:
    """Return several users' samples end to end."""
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def last_batch(samples: int, batch_size: int, pads_last: bool) -> int:
    """Return the size of an epoch's last batch."""
    left = (samples - 1) % batch_size + 1
    return min(batch_size, samples) if pads_last and left < SHORT_BATCH else left


class BatchOrder:
    """Endless shuffled epochs, which are the same however they are taken. A short last batch is
    kept. With `pads_last`, a very short one is filled from the start of its epoch."""

    def __init__(
        self, samples: int, batch_size: int, rng: np.random.Generator, pads_last: bool = False
    ) -> None:
        self._samples, self._rng = samples, rng
        self._epoch_sizes = np.diff([*range(0, samples, batch_size), samples])
        self._epoch_sizes[-1:] = last_batch(samples, batch_size, pads_last)
        self._indices = self._sizes = np.empty(0, np.int64)

    def take(self, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the next steps' sample indices, end to end, and each step's batch size."""
        epochs = max(0, -((len(self._sizes) - steps) // len(self._epoch_sizes)))
        shuffles = [self._rng.permutation(self._samples) for _ in range(epochs)]
        if epochs and (length := self._epoch_sizes.sum()) > self._samples:
            shuffles = [np.resize(shuffle, length) for shuffle in shuffles]
        indices = np.concatenate([self._indices, *shuffles])
        sizes = np.concatenate([self._sizes, np.tile(self._epoch_sizes, epochs)])
        taken = sizes[:steps].sum()
        self._indices, self._sizes = indices[taken:], sizes[steps:]
        return indices[:taken], sizes[:steps]


class PoissonBatches:
    """Batches in which each sample is independently, as DP-SGD's accounting assumes. They are the
    same however they are taken, and may be empty."""

    def __init__(self, samples: int, batch_size: int, source: RandomSource) -> None:
        self._samples, self._rate, self._source = samples, batch_size / samples, source
        self._draws = 2 * batch_size + 16

    def take(self, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the next steps' sample indices, end to end, and each step's batch size."""
        batches = [self._batch() for _ in range(steps)]
        return np.concatenate(batches), np.array(list(map(len, batches)))

    def _batch(self) -> NDArray[np.int64]:
        if self._rate >= 1:
            return np.arange(self._samples)
        # The gaps between members are geometric, so a batch costs its own size and not the data's.
        found = np.array([-1])
        while found[-1] < self._samples:
            gaps = np.log(self._source.random(self._draws)) / math.log1p(-self._rate)
            found = np.concatenate([found, found[-1] + (gaps.astype(np.int64) + 1).cumsum()])
        return found[1 : found.searchsorted(self._samples)]


def padded(
    indices: NDArray[np.int64], sizes: NDArray[np.int64], steps: int, rows: int
) -> NDArray[np.int32]:
    """Return batches as the rows of a table, padded with -1."""
    table = np.full((steps, rows), -1, np.int32)
    table[: len(sizes)][np.arange(rows) < sizes[:, None]] = indices
    return table


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an empty array that a backend can read in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(size + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


class StackedSamples(NamedTuple):
    """Several users' training samples end to end, in memory or on a device."""

    arrays: tuple[Any, ...]
    """x, y and any weights."""
    spans: dict[str, range]

    @classmethod
    def of(cls, users: list[tuple[str, TrainingSamples]], start: int = 0) -> "StackedSamples":
        """Return those users' samples, whose rows count from `start`."""
        bounds = pairwise(accumulate((len(samples.y) for _, samples in users), initial=start))
        spans = {user: range(*span) for (user, _), span in zip(users, bounds, strict=True)}
        return cls(tuple(joined([samples for _, samples in users])), spans)


class EvalBatches(NamedTuple):
    """Several users' samples end to end, cut into batches that never mix two users."""

    samples: Samples
    bounds: NDArray[np.int32]
    sizes: list[int]


def bundles(users: Iterable[Samples]) -> Iterator[EvalBatches]:
    """Yield users' samples in groups that are large enough for one call."""
    group, size = [], 0
    for samples in users:
        group.append(samples)
        size += samples.x.nbytes
        if size >= BUNDLE_BYTES:
            yield _bundle(group)
            group, size = [], 0
    if group:
        yield _bundle(group)


def _bundle(users: list[Samples]) -> EvalBatches:
    sizes = [len(samples.y) for samples in users]
    batches = [min(EVALUATION_BATCH, n - i) for n in sizes for i in range(0, n, EVALUATION_BATCH)]
    joined = Samples(*(np.concatenate(parts) for parts in zip(*users, strict=True)))
    return EvalBatches(joined, np.cumsum([0, *batches], dtype=np.int32), sizes)


class HasSplit(Protocol):
    """A request that says how validation samples are held out."""

    @property
    def seed(self) -> int:
        """The run's seed."""

    @property
    def validation(self) -> float:
        """The share of samples that is held out."""


def training_samples(
    dataset: Dataset, task: HasSplit, user: str, class_weights: list[float] | None = None
) -> TrainingSamples:
    """Return a user's training samples as the model takes them, without the validation ones."""
    return _for_model(dataset, _stored(dataset, user, task.validation, task.seed), class_weights)


def validation_samples(dataset: Dataset, task: HasSplit, user: str) -> Samples:
    """Return the samples that a user holds out, with their stored labels."""
    x, y = stored_samples(dataset, user, "train")
    held = _held_out(dataset, user, len(y), task.validation, task.seed)
    return Samples(dataset.schema.model_inputs(x[held]), y[held])


def testing_samples(dataset: Dataset, user: str) -> Samples:
    """Return a user's test samples, with their stored labels."""
    x, y = stored_samples(dataset, user, "test")
    return Samples(dataset.schema.model_inputs(x.copy()), y)


def drawn_samples(dataset: Dataset, task: TrainRequest, pool: PooledSample) -> TrainingSamples:
    """Return samples drawn from many users. None comes twice before all have come once."""
    samples = _pooled(dataset, pool.users, task.validation, task.seed)
    rng, count = task.stream("pool"), len(samples.y)
    epochs, rest = divmod(pool.samples, count)
    rows = np.r_[np.tile(np.arange(count), epochs), rng.choice(count, rest, replace=False)]
    return _for_model(dataset, rows_of(samples, rows), task.class_weights)


@lru_cache(maxsize=1)
def _pooled(dataset: Dataset, bits: bytes, validation: float, seed: int) -> TrainingSamples:
    """Return the users' samples as stored, which for images is a quarter of what a model takes."""
    users = among(dataset.users, from_bits(bits, len(dataset.users)))
    return joined([_stored(dataset, user, validation, seed) for user in users])


def _stored(dataset: Dataset, user: str, validation: float, seed: int) -> TrainingSamples:
    samples: TrainingSamples = stored_samples(dataset, user, "train")
    if dataset.schema.roles.weight:
        weights = dataset.annotation(WEIGHT, dataset.indices_of([user]))
        assert weights is not None
        samples = WeightedSamples(samples.x, samples.y, weights)
    # A mask makes a copy, which later steps may write to.
    return rows_of(samples, ~_held_out(dataset, user, len(samples.y), validation, seed))


def _for_model(
    dataset: Dataset, stored: TrainingSamples, class_weights: list[float] | None
) -> TrainingSamples:
    """A class's weight multiplies any that a sample has of its own."""
    x, y = dataset.schema.model_inputs(stored.x), dataset.schema.model_targets(stored.y)
    weights = stored.weights if isinstance(stored, WeightedSamples) else None
    if class_weights:
        by_class = np.array(class_weights, np.float32)[y]
        weights = by_class if weights is None else weights * by_class
    return Samples(x, y) if weights is None else WeightedSamples(x, y, weights)
