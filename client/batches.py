"""The order in which a user's samples are seen."""

import numpy as np
from numpy.typing import NDArray

from common.dataset import Samples
from common.seeding import stream
from common.workload import validation_size


class BatchOrder:
    """Endless shuffled epochs, the same however they are taken. A short last batch is kept."""

    def __init__(self, samples: int, batch_size: int, rng: np.random.Generator) -> None:
        self._samples, self._rng = samples, rng
        self._epoch_sizes = np.diff([*range(0, samples, batch_size), samples])
        self._indices = self._sizes = np.empty(0, np.int64)

    def take(self, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The next steps' sample indices, end to end, and each step's batch size."""
        epochs = max(0, -((len(self._sizes) - steps) // len(self._epoch_sizes)))
        shuffles = [self._rng.permutation(self._samples) for _ in range(epochs)]
        indices = np.concatenate([self._indices, *shuffles])
        sizes = np.concatenate([self._sizes, np.tile(self._epoch_sizes, epochs)])
        taken = sizes[:steps].sum()
        self._indices, self._sizes = indices[taken:], sizes[steps:]
        return indices[:taken], sizes[:steps]


def hold_out(samples: Samples, share: float, seed: int, user: str) -> tuple[Samples, Samples]:
    """A user's training and validation samples, the same in every round."""
    size = validation_size(len(samples.y), share)
    if not size:
        return samples, Samples(samples.x[:0], samples.y[:0])
    held = stream(seed, "validation", user=user).permutation(len(samples.y)) < size
    return Samples(samples.x[~held], samples.y[~held]), Samples(samples.x[held], samples.y[held])
