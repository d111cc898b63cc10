"""The interface of an engine. Batch order, clocks and messages are the node's concern."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedpace.client.data import StackedSamples, TrainingSamples
from fedpace.client.encoding import Encoder
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.submodel import Structure
from fedpace.common.model.weights import Stack, Trainable, Vector, Weights
from fedpace.common.objective import ObjectiveFile
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest

BatchPlan = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The sample indices of some batches, concatenated, and the size of each batch."""


class LocalTrainer(Protocol):
    """One user's local training, in progress."""

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        """Take a step on each batch of a `BatchPlan`, and wait until they are done. Return the
        loss summed over every sample seen so far."""

    def weights(self) -> Weights:
        """Return the weights after the steps so far."""


class Sums(NamedTuple):
    """Evaluation results, summed over one user's samples."""

    correct: int
    loss: float
    counters: Vector
    """The counters of the model's compiled metrics."""


class Engine(Protocol):
    """Trains and scores one model, for any number of threads. Weights are passed without the
    frozen ones."""

    id: EngineId
    platform: str
    on_gpu: bool
    trainable: Trainable
    structure: Structure | None
    """How the full model was cut, if this is a sub-model."""
    encoder: Encoder | None
    """What a dataset's samples must go through before any method takes them."""
    frozen_sha256: str | None
    needs_large_batches: bool
    """Whether BatchNorm takes its statistics over the batch axis alone."""

    def with_frozen(self, arrays: Weights, sha256: str) -> Self:
        """Return a copy with other frozen weights, which shares the compiled code."""

    def trial_weights(self) -> Weights:
        """Return the model's initial weights for seed 0."""

    def prepare(self, spec: StepSpec, padding: Padding) -> None:
        """Compile this kind of step, so that compiling counts against no user's deadline."""

    def begin(
        self,
        weights: Weights,
        samples: TrainingSamples,
        request: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None = None,
        previous: Weights | None = None,
    ) -> LocalTrainer:
        """Start a user's training from `weights`.

        `anchor` is the global model, if the user starts from another. A thread may have one
        trainer with an anchor and one without in progress at a time. `previous` is the user's
        previous model, for an objective that wants it. By default it is the global one.
        """

    def begin_private(
        self,
        weights: Weights,
        samples: TrainingSamples,
        request: TrainRequest,
        correction: Vector | None,
        noise: CipherStream,
    ) -> LocalTrainer:
        """Start a site's DP-SGD. Each step's gradient is the sum of its samples' clipped gradients
        and of one `fill_normal` of noise, divided by the request's batch size. Its loss is 0."""

    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Sums]:
        """Evaluate each user's samples. A result must not depend on who else is scored."""

    def metric_values(self, counters: Vector) -> dict[str, float]:
        """Compute the model's compiled metrics from their counters."""

    def outputs(self, weights: Weights, x: NDArray[Any]) -> NDArray[np.float32]:
        """Return each sample's logits, or in regression its predicted value."""

    def gradient(
        self, weights: Weights, samples: TrainingSamples, anchor: Weights | None = None
    ) -> Vector:
        """Return the gradient of the mean loss over all the samples, in inference mode.

        With `anchor`, the global model that the user received, the loss is the custom objective
        if there is one. Its `prepare` sees all the samples, and its `loss` sees them in order, in
        batches of `EVALUATION_BATCH` that are weighted by their sizes.
        """


class Lane(NamedTuple):
    """One user's part in a call that trains several users side by side."""

    task: TrainRequest
    correction: Vector | None
    plan: BatchPlan


@runtime_checkable
class CohortEngine(Engine, Protocol):
    """An engine that can also train users side by side, with the same bytes as `begin` gives."""

    def lanes_for(self, cohort: int, rows: int, fixed: bool) -> int:
        """Return how many users one call should train: as many as fit in memory, the whole cohort
        if `fixed`, or 1 if the model's batches cannot be padded."""

    def keep(self, users: Iterable[tuple[str, TrainingSamples]]) -> StackedSamples | None:
        """Copy these users' samples to the device, or return None if they do not fit."""

    def train_together(
        self, weights: Weights, samples: StackedSamples, group: Sequence[Lane]
    ) -> tuple[Stack, list[float]]:
        """Train a group of users. Return their weights, and each one's loss summed over samples."""


EngineMaker = Callable[[str, Schema, EngineId, ObjectiveFile | None, float, ModelOptions], Engine]
"""Builds an engine from a model's name, the schema, the run's engine id and objective, a width
and the model's options."""
