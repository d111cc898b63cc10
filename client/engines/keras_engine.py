"""What every engine that runs a Keras model does alike."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sized
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpace.client.data import (
    EVALUATION_BATCH,
    EvalBatches,
    TrainingSamples,
    WeightedSamples,
    bundles,
    rows_of,
)
from fedpace.client.engines.base import LocalTrainer, Sums
from fedpace.common.data.samples import Samples
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.weights import Vector, Weights, join
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM, TrainRequest
from fedpace.common.seeding import stream


class KerasEngine(ABC):
    def __init__(self, learner: Learner, engine_id: EngineId) -> None:
        self.learner, self.id, self.trainable = learner, engine_id, learner.trainable
        self._trial, frozen = learner.split_weights()
        self.frozen_sha256 = frozen.sha256
        self._frozen = list(map(self._tensor, frozen.arrays))
        self._ready: set[object] = set()
        self.needs_large_batches = learner.traits.needs_large_batches

    def prepare(self, recipe: StepSpec, padding: Padding) -> None:
        """By taking one step."""
        if (key := (recipe, self._shapes(padding))) in self._ready:
            return
        schema, rows = self.learner.schema, min(2, padding.rows)
        x = np.zeros((rows, *schema.input_shape), schema.input_dtype)
        y, ones = np.zeros(rows, schema.target_dtype), np.ones(rows, np.float32)
        samples = WeightedSamples(x, y, ones) if recipe.weighted else Samples(x, y)
        correction = np.zeros(self.trainable.size, np.float32) if recipe.correction else None
        task = TrainRequest.trial(recipe, padding)
        descent = self._descent(recipe, self._trial, samples, task, correction, None)
        descent.step(np.arange(rows), np.array([rows]))
        self._ready.add(key)

    def begin(
        self,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None = None,
    ) -> LocalTrainer:
        recipe = self._recipe(task, samples, correction)
        self.prepare(recipe, task.padding)
        return self._descent(recipe, weights, samples, task, correction, anchor)

    def trial_weights(self) -> Weights:
        return self._trial

    def with_frozen(self, arrays: Weights, sha256: str) -> Self:
        other = copy.copy(self)
        other._frozen, other.frozen_sha256 = list(map(self._tensor, arrays)), sha256
        return other

    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Sums]:
        values, found = self._evaluating(weights), []
        width = 2 + sum(math.prod(v.shape) for v in self.learner.metrics.variables)
        for bundle in bundles(users):
            rows = iter(self._score(values, bundle).reshape(-1, width))
            for size in bundle.sizes:
                total = sum((next(rows) for _ in range(0, size, EVALUATION_BATCH)), np.zeros(width))
                found.append(Sums(int(total[0]), total[1], total[2:]))
        return found

    def metric_values(self, counters: Vector) -> dict[str, float]:
        return self.learner.metrics.values(counters)

    def outputs(self, weights: Weights, x: NDArray[Any]) -> NDArray[np.float32]:
        values, starts = self._evaluating(weights), range(0, len(x), EVALUATION_BATCH)
        batches = (x[start : start + EVALUATION_BATCH].copy() for start in starts)
        return np.concatenate([self._outputs(values, batch) for batch in batches])

    def gradient(self, weights: Weights, samples: TrainingSamples) -> Vector:
        values, total = self._evaluating(weights), np.zeros(self.trainable.size, np.float32)
        for start in range(0, len(samples.y), EVALUATION_BATCH):
            batch = rows_of(samples, slice(start, start + EVALUATION_BATCH))
            parts = [np.asarray(part) for part in self._gradient(values, batch)]
            total += join(parts) * (len(batch.y) / len(samples.y))
        return total

    def _recipe(self, task: TrainRequest, samples: Sized, correction: Vector | None) -> StepSpec:
        """Takes x, y and any weights."""
        is_small = self.needs_large_batches and task.batch_size < FEWEST_FOR_BATCHNORM
        found = {"weighted": len(samples) > 2, "small_batch": is_small}
        return task.recipe(correction is not None).model_copy(update=found)

    def _optimizer_at_rest(self, recipe: StepSpec) -> list[Any]:
        own = self.learner.optimizer
        return list(map(self._tensor, own.initial_values())) if own and recipe.compiled else []

    def _training(self, weights: Weights, task: TrainRequest) -> Values:
        return self._values(weights, task.stream("dropout"))

    def _lesson(self, given: Weights, samples: TrainingSamples) -> ObjectiveInputs | None:
        if not self.learner.objective:
            return None
        prepared = self.learner.objective.prepare(Samples(samples.x, samples.y))
        return ObjectiveInputs(
            *self._evaluating(given)[:2], {k: self._tensor(v) for k, v in prepared.items()}
        )

    def _evaluating(self, weights: Weights) -> Values:
        return self._values(weights, stream(0, "evaluation"))

    def _values(self, weights: Weights, seeds: np.random.Generator) -> Values:
        trainable, state = (list(map(self._tensor, g)) for g in self.learner.arrays(weights, seeds))
        return Values(trainable, state, self._frozen)

    @abstractmethod
    def _shapes(self, padding: Padding) -> object:
        """The part of it on which a compilation depends."""

    @abstractmethod
    def _descent(
        self,
        recipe: StepSpec,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None,
    ) -> LocalTrainer: ...

    @abstractmethod
    def _tensor(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _score(self, values: Values, bundle: EvalBatches) -> NDArray[np.float64]:
        """A row for each batch: its hits, its summed loss and the compiled metrics' counters."""

    @abstractmethod
    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]: ...

    @abstractmethod
    def _gradient(self, values: Values, batch: TrainingSamples) -> list[Any]: ...
