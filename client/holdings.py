"""A node's samples as its tasks ask for them: one user's, or drawn from all."""

from functools import lru_cache
from typing import Protocol

import numpy as np

from client.batches import TrainingSamples, WeightedSamples, joined, rows_of
from common.data.annotations import WEIGHT
from common.data.dataset import Dataset
from common.data.samples import Samples
from common.data.user_lists import among, from_bits
from common.data.validation import held_out
from common.protocol.training import Pool, TrainTask


class Splitting(Protocol):
    @property
    def seed(self) -> int: ...

    @property
    def validation(self) -> float: ...


def training_samples(
    dataset: Dataset, task: Splitting, user: str, class_weights: list[float] | None = None
) -> TrainingSamples:
    return _for_model(dataset, _stored(dataset, user, task.validation, task.seed), class_weights)


def validation_samples(dataset: Dataset, task: Splitting, user: str) -> Samples:
    x, y = dataset.read(user, "train")
    held = held_out(dataset, user, len(y), task.validation, task.seed)
    return Samples(x[held], y[held])


def drawn_samples(dataset: Dataset, task: TrainTask, pool: Pool) -> TrainingSamples:
    """None comes twice before all have come once."""
    samples = _together(dataset, pool.users, task.validation, task.seed)
    rng, count = task.stream("pool"), len(samples.y)
    epochs, rest = divmod(pool.samples, count)
    rows = np.r_[np.tile(np.arange(count), epochs), rng.choice(count, rest, replace=False)]
    return _for_model(dataset, rows_of(samples, rows), task.class_weights)


@lru_cache(maxsize=1)
def _together(dataset: Dataset, bits: bytes, validation: float, seed: int) -> TrainingSamples:
    """As they are stored, which for images is a quarter of what a model takes."""
    users = among(dataset.users, from_bits(bits, len(dataset.users)))
    return joined([_stored(dataset, user, validation, seed) for user in users])


def _stored(dataset: Dataset, user: str, validation: float, seed: int) -> TrainingSamples:
    samples: TrainingSamples = dataset.stored(user, "train")
    if dataset.schema.roles.weight:
        weights = dataset.annotation(WEIGHT, dataset.places([user]))
        assert weights is not None
        samples = WeightedSamples(samples.x, samples.y, weights)
    if not validation:
        return samples
    return rows_of(samples, ~held_out(dataset, user, len(samples.y), validation, seed))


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
