"""What a node needs of an engine. Batches, clocks and messages are none of an engine's concern."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedpace.client.data import StackedSamples, TrainingSamples
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.weights import Stack, Trainable, Vector, Weights
from fedpace.common.objective import ObjectiveFile
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest


class LocalTrainer(Protocol):
    """One user's training, under way."""

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        """Take a step for each batch, given their samples end to end and their sizes. Returns
        when they are done, with the loss summed over every sample seen so far."""

    def weights(self) -> Weights: ...


class Sums(NamedTuple):
    """Over one user's samples."""

    correct: int
    loss: float
    counters: Vector
    """Of the model's compiled metrics."""


class Engine(Protocol):
    """Trains and scores one model. Any number of threads may share it. Weights go in and out
    without the frozen ones."""

    id: EngineId
    platform: str
    on_gpu: bool
    trainable: Trainable
    frozen_sha256: str | None
    needs_large_batches: bool
    """Whether BatchNorm takes its statistics over nothing but the batch."""

    def with_frozen(self, arrays: Weights, sha256: str) -> Self:
        """The same with other frozen weights. It shares what is compiled."""

    def trial_weights(self) -> Weights:
        """The model as seed 0 makes it."""

    def prepare(self, recipe: StepSpec, padding: Padding) -> None:
        """Compile whatever such steps need, so that no user's clock pays for it."""

    def begin(
        self,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None = None,
    ) -> LocalTrainer:
        """`anchor` is the global model, where that is not what the user starts from. A thread may
        have one descent with an anchor and one without under way together."""

    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Sums]:
        """A user's score must not depend on who else is scored."""

    def metric_values(self, counters: Vector) -> dict[str, float]: ...

    def outputs(self, weights: Weights, x: NDArray[Any]) -> NDArray[np.float32]:
        """For one user's samples: logits, or one value each."""

    def gradient(self, weights: Weights, samples: TrainingSamples) -> Vector:
        """Of the mean loss over all the samples, with the model as it is in evaluation."""


class Lane(NamedTuple):
    task: TrainRequest
    correction: Vector | None
    plan: tuple[NDArray[np.int64], NDArray[np.int64]]
    """All of its batches, as `LocalTrainer.step` takes them."""


@runtime_checkable
class CohortEngine(Engine, Protocol):
    """One that can also train users side by side, each to the bytes that `begin` gives it."""

    def lanes_for(self, cohort: int, rows: int, fixed: bool) -> int:
        """How many of them a call should take. It is 1 for a model that cannot be padded."""

    def keep(self, users: Iterable[tuple[str, TrainingSamples]]) -> StackedSamples | None:
        """On the device, if they fit."""

    def train_together(
        self, weights: Weights, stock: StackedSamples, group: Sequence[Lane]
    ) -> tuple[Stack, list[float]]:
        """Also gives each user's loss, summed over the samples that it saw."""


EngineMaker = Callable[[str, Schema, EngineId, ObjectiveFile | None], Engine]
"""Takes a model's name, the data's schema, and the engine and objective that the run asks for."""
