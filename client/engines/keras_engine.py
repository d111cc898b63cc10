"""The base class of the engines that run a Keras model."""

import copy
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sized
from functools import partial
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import (
    EVALUATION_BATCH,
    EvalBatches,
    TrainingSamples,
    WeightedSamples,
    bundles,
    rows_of,
)
from fedpace.client.encoding import Encoder, short_texts
from fedpace.client.engines.base import Engine, LocalTrainer, Sums
from fedpace.client.engines.clipping import ClippedSum, clipped_sum_for
from fedpace.client.engines.dp_sgd import PrivateTrainer, private_steps
from fedpace.client.engines.features import PrefixFeatures
from fedpace.client.engines.local_step import Differentiate, Hyperparameters, StepInputs, TrainState
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.weights import Vector, Weights, join
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM, TrainRequest
from fedpace.common.seeding import stream


class TrainerArgs(NamedTuple):
    """The arguments of `Engine.begin`, with the kind of step that they call for."""

    spec: StepSpec
    weights: Weights
    samples: TrainingSamples
    request: TrainRequest
    correction: Vector | None
    anchor: Weights | None = None
    previous: Weights | None = None


class KerasEngine(Engine):
    """The part of an engine that is the same on every backend."""

    def __init__(self, learner: Learner, engine_id: EngineId) -> None:
        self.learner, self.id, self.trainable = learner, engine_id, learner.trainable
        self._frozen = self._own_frozen()
        self.frozen_sha256 = learner.split_weights(self._arrays())[1].sha256
        self._compiled: set[object] = set()
        # Containers, which copies with other frozen weights share.
        self._private: list[ClippedSum] = []
        self._private_steps: dict[StepSpec, Callable[..., Any]] = {}
        self._private_lock = threading.Lock()
        self.structure = learner.structure
        self.needs_large_batches = learner.properties.needs_large_batches
        self.encoder = Encoder(learner.schema, learner.text, None) if learner.text else None
        self._prefix: tuple[Callable[..., Any], Any, Schema, str] | None = None

    def use_prefix(self, prefix: Any, inputs: Schema, identity: str) -> None:
        """Make the encoder apply the frozen prefix that the learner's network lacks. It takes
        samples of the schema `inputs`, and `identity` stands for its code."""

        def features(frozen: list[Any], batch: Any) -> Any:
            with keras.StatelessScope(
                list(zip(self.learner.variables.frozen, frozen, strict=True))
            ):
                return prefix(batch, training=False)

        self._prefix = (
            self._batch_function(features, prefix._inputs_struct),
            prefix,
            inputs,
            identity,
        )
        self._bind_prefix()

    def _bind_prefix(self) -> None:
        assert self._prefix
        (function, prefix, inputs, identity), frozen, schema = (
            self._prefix,
            self._frozen,
            self.learner.schema,
        )

        def batch(x: NDArray[Any]) -> NDArray[np.float32]:
            given = wiring.inputs_for(prefix, inputs, x)
            return np.asarray(
                function(
                    frozen,
                    keras.tree.pack_sequence_as(prefix._inputs_struct, keras.tree.flatten(given)),
                )
            )

        whole = repr((identity, self.frozen_sha256, self.id, self.platform, keras.__version__))
        self.encoder = Encoder(
            schema, self.learner.text, PrefixFeatures(batch, schema.channels, whole)
        )

    @override
    def prepare(self, spec: StepSpec, padding: Padding) -> None:
        if (key := (spec, self._shape_key(padding))) in self._compiled:
            return
        schema, rows = self.learner.schema, min(2, padding.rows)
        x = short_texts(np.zeros((rows, *schema.input_shape), schema.input_dtype), self.encoder)
        y, ones = (
            np.zeros((rows, *schema.label_shape), schema.target_dtype),
            np.ones(rows, np.float32),
        )
        samples = WeightedSamples(x, y, ones) if spec.weighted else Samples(x, y)
        correction = np.zeros(self.trainable.size, np.float32) if spec.correction else None
        request = TrainRequest.trial(spec, padding)
        args = TrainerArgs(spec, self.trial_weights(), samples, request, correction)
        self._compile_step(key, args, rows)

    @override
    def begin(
        self,
        weights: Weights,
        samples: TrainingSamples,
        request: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None = None,
        previous: Weights | None = None,
    ) -> LocalTrainer:
        spec = self._step_spec(request, samples, correction)
        args = TrainerArgs(spec, weights, samples, request, correction, anchor, previous)
        self._compile_for(args)
        return self._trainer(args)

    @override
    def begin_private(
        self,
        weights: Weights,
        samples: TrainingSamples,
        request: TrainRequest,
        correction: Vector | None,
        noise: CipherStream,
    ) -> LocalTrainer:
        spec, values = (
            self._step_spec(request, samples, correction),
            self._values(weights, request.stream("dropout")),
        )
        with self._private_lock:
            if not self._private:
                self._private.append(clipped_sum_for(self.learner, self._differentiate()))
            if spec not in self._private_steps:
                steps = partial(private_steps, self.learner, self._private[0], spec)
                self._private_steps[spec] = self._compiled_function(steps)
            carry = TrainState.initial(
                spec, values.trainable, values.state, self._initial_optimizer(spec)
            )
            hyper, anchor = (
                self._tensor(Hyperparameters.vector(request)),
                values.trainable * spec.proximal,
            )
            start = (
                carry,
                StepInputs(hyper, anchor, self._correction_terms(correction), values.frozen),
            )
            rows = self._private[0].rows(request.batch_size)
            return PrivateTrainer(
                self.learner, self._private_steps[spec], start, samples, request, rows, noise
            )

    @override
    def trial_weights(self) -> Weights:
        return self.learner.split_weights(self._arrays())[0]

    @override
    def with_frozen(self, arrays: Weights, sha256: str) -> Self:
        other = copy.copy(self)
        other._frozen, other.frozen_sha256 = self._tensors(arrays), sha256
        if self._prefix:
            other._bind_prefix()
        return other

    @override
    def score(self, weights: Weights, users: Iterable[Samples]) -> list[Sums]:
        values, sums = self._inference_values(weights), []
        width = 2 + sum(math.prod(v.shape) for v in self.learner.metrics.variables)
        for batches in bundles(users):
            rows = iter(self._score(values, batches).reshape(-1, width))
            for size in batches.sizes:
                total = sum((next(rows) for _ in range(0, size, EVALUATION_BATCH)), np.zeros(width))
                sums.append(Sums(int(total[0]), total[1], total[2:]))
        return sums

    @override
    def metric_values(self, counters: Vector) -> dict[str, float]:
        return self.learner.metrics.values(counters)

    @override
    def outputs(self, weights: Weights, x: NDArray[Any]) -> NDArray[np.float32]:
        values, starts = self._inference_values(weights), range(0, len(x), EVALUATION_BATCH)
        batches = (x[start : start + EVALUATION_BATCH].copy() for start in starts)
        return np.concatenate([self._outputs(values, batch) for batch in batches])

    @override
    def gradient(
        self, weights: Weights, samples: TrainingSamples, anchor: Weights | None = None
    ) -> Vector:
        values, total = self._inference_values(weights), np.zeros(self.trainable.size, np.float32)
        objective = self._objective_inputs(anchor, samples) if anchor else None
        for start in range(0, len(samples.y), EVALUATION_BATCH):
            batch = rows_of(samples, slice(start, start + EVALUATION_BATCH))
            parts = [np.asarray(part) for part in self._gradient(values, batch, objective)]
            total += join(parts) * (len(batch.y) / len(samples.y))
        return total

    def _arrays(self) -> Weights:
        return list(self.learner.model.get_weights())

    def _own_frozen(self) -> list[Any]:
        return self._tensors(map(ops.convert_to_numpy, self.learner.variables.frozen))

    def _compile_for(self, args: TrainerArgs) -> None:
        """Compile whatever this user's steps need, before its clock starts."""
        self.prepare(args.spec, args.request.padding)

    def _compile_step(self, key: object, args: TrainerArgs, rows: int) -> None:
        self._trainer(args).step(np.arange(rows), np.array([rows]))
        self._compiled.add(key)

    def _step_spec(
        self, request: TrainRequest, arrays: Sized, correction: Vector | None
    ) -> StepSpec:
        """Return the kind of step for a request whose `arrays` are x, y and any sample weights."""
        is_small = self.needs_large_batches and request.batch_size < FEWEST_FOR_BATCHNORM
        of_data = {"weighted": len(arrays) > 2, "small_batch": is_small}
        return request.step_spec(correction is not None).model_copy(update=of_data)

    def _initial_optimizer(self, spec: StepSpec) -> list[Any]:
        optimizer = self.learner.optimizer
        return self._tensors(optimizer.initial_values()) if optimizer and spec.compiled else []

    def _correction_terms(self, correction: Vector | None) -> list[Any]:
        return [] if correction is None else self._tensors(self.trainable.split(correction))

    def _objective_inputs(
        self, anchor: Weights, samples: TrainingSamples, previous: Weights | None = None
    ) -> ObjectiveInputs | None:
        if not self.learner.objective:
            return None
        prepared = self.learner.objective.prepare(Samples(samples.x, samples.y))
        tensors = {name: self._tensor(value) for name, value in prepared.items()}
        wants_previous = self.learner.objective.instance.wants_previous
        earlier = self._inference_values(previous or anchor)[:2] if wants_previous else None
        return ObjectiveInputs(*self._inference_values(anchor)[:2], tensors, earlier)

    def _training_values(self, weights: Weights, request: TrainRequest) -> Values:
        return self._values(weights, request.stream("dropout"))

    def _inference_values(self, weights: Weights) -> Values:
        return self._values(weights, stream(0, "evaluation"))

    def _values(self, weights: Weights, rng: np.random.Generator) -> Values:
        trainable, state = map(self._tensors, self.learner.from_weights(weights, rng))
        return Values(trainable, state, self._frozen)

    def _tensors(self, arrays: Iterable[NDArray[Any]]) -> list[Any]:
        return list(map(self._tensor, arrays))

    @abstractmethod
    def _tensor(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _differentiate(self) -> Differentiate: ...

    @abstractmethod
    def _compiled_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of arrays that is compiled for each of their shapes, and that returns
        only when it has finished."""

    @abstractmethod
    def _batch_function(self, function: Callable[..., Any], inputs: Any) -> Callable[..., Any]:
        """Compile a function of the frozen weights and of batches like a model's `inputs`, which
        may have any number of rows."""

    @abstractmethod
    def _shape_key(self, padding: Padding) -> object:
        """Return the part of the padding on which a compiled step depends."""

    @abstractmethod
    def _trainer(self, args: TrainerArgs) -> LocalTrainer: ...

    @abstractmethod
    def _score(self, values: Values, batches: EvalBatches) -> NDArray[np.float64]:
        """Return a row for each batch: its correct count, summed loss and metrics' counters."""

    @abstractmethod
    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]: ...

    @abstractmethod
    def _gradient(
        self, values: Values, batch: TrainingSamples, objective: ObjectiveInputs | None
    ) -> list[Any]: ...
