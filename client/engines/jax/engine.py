"""The `CohortEngine` that runs a Keras model on JAX."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import (
    EVALUATION_BATCH,
    EvalBatches,
    StackedSamples,
    TrainingSamples,
    last_batch,
)
from fedpace.client.engines.base import CohortEngine, Engine, Lane, LocalTrainer
from fedpace.client.engines.jax import kernels, programs
from fedpace.client.engines.jax.memory import free_bytes, lane_bytes
from fedpace.client.engines.jax.programs import JaxStack, JaxTrainer, Lanes, sequential_sum
from fedpace.client.engines.keras_engine import KerasEngine, TrainerArgs
from fedpace.client.engines.local_step import Differentiate, Hyperparameters, StepInputs
from fedpace.common import environment
from fedpace.common.model.learning.checks import can_pad
from fedpace.common.model.learning.learner import Learner, Minibatch, ObjectiveInputs, Values
from fedpace.common.model.weights import Stack, Vector, Weights
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest

SMALL_EVALUATION_BATCH, USERS_PER_TRANSFER, STEPS_PER_CALL = 32, 256, 64


def build_engine(name: str, learner: Learner, engine_id: EngineId) -> Engine:
    """Build the JAX engine for a model, with faster kernels if it runs on a GPU."""
    with keras.device("cpu"):
        pads = can_pad(learner, not Plugin.named(name))
    if jax.default_backend() == "gpu":
        kernels.speed_up(learner.model)
    return JaxEngine(learner, engine_id, pads)


class JaxEngine(KerasEngine, CohortEngine):
    """An engine that vectorises training over users, if it may pad the model's batches."""

    def __init__(self, learner: Learner, engine_id: EngineId, pads: bool) -> None:
        super().__init__(learner, engine_id)
        self._device, self._pads = jax.devices()[0], pads
        self.on_gpu = self._device.platform == "gpu"
        hardware = self._device.device_kind if self.on_gpu else environment.cpu()
        self.platform = f"{hardware}, JAX {jax.__version__}"
        self.programs = programs.Programs(learner, pads)
        # On a CPU convolutions are many times slower inside a loop, and their steps need none.
        convolves = any(
            "Conv" in type(layer).__name__ for layer in learner.network._flatten_layers()
        )
        self._max_steps = STEPS_PER_CALL if pads and not convolves else 1
        self._last_transferred: tuple[Weights, list[Any]] = [], []

    @override
    def lanes_for(self, cohort: int, rows: int, fixed: bool) -> int:
        if not self._pads or fixed:
            return cohort if self._pads else 1
        budget = free_bytes(self._device) // 2
        calls = -(-cohort // max(1, budget // lane_bytes(self.learner, rows)))
        return -(-cohort // calls)

    @override
    def keep(self, users: Iterable[tuple[str, TrainingSamples]]) -> StackedSamples | None:
        # Concatenating the pieces needs as much memory again.
        budget, pieces = free_bytes(self._device) // 4, []
        spans: dict[str, range] = {}
        remaining, count = iter(users), 0
        while group := list(itertools.islice(remaining, USERS_PER_TRANSFER)):
            piece = StackedSamples.of(group, count)
            budget, count = budget - piece.arrays[0].nbytes, count + len(piece.arrays[0])
            if budget < 0:
                return None
            pieces.append(jax.device_put(piece.arrays))
            spans |= piece.spans
        return StackedSamples(tuple(map(jax.numpy.concatenate, zip(*pieces, strict=True))), spans)

    @override
    def train_together(
        self, weights: Weights, samples: StackedSamples, group: Sequence[Lane]
    ) -> tuple[Stack, list[float]]:
        spec = self._step_spec(group[0].task, samples.arrays, group[0].correction)
        lanes = self._lanes(spec, weights, [(lane.task, lane.correction) for lane in group])
        losses = lanes.run(samples, [lane.task.user for lane in group], [g.plan for g in group])
        arrays = self.learner.to_weights(lanes.carry.weights, lanes.carry.state)
        return JaxStack(arrays), list(map(sequential_sum, losses))

    def _tensor(self, array: NDArray[Any]) -> Any:
        return jax.device_put(array)

    def _differentiate(self) -> Differentiate:
        return programs.differentiate

    def _compiled_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(function)
        return lambda *arguments: jax.tree.map(
            lambda a: a.block_until_ready(), compiled(*arguments)
        )

    def _batch_function(self, function: Callable[..., Any], inputs: Any) -> Callable[..., Any]:
        compiled = jax.jit(function)

        def run(frozen: list[Any], batch: Any) -> Any:
            # Repeating rows up to one of a few sizes keeps the compilations few.
            count = len(jax.tree.leaves(batch)[0])
            rows = np.minimum(np.arange(max(4, 1 << (count - 1).bit_length())), count - 1)
            return np.asarray(compiled(frozen, jax.tree.map(lambda a: np.asarray(a)[rows], batch)))[
                :count
            ]

        return run

    def _shape_key(self, padding: Padding) -> object:
        return padding if self._pads else None

    def _compile_for(self, args: TrainerArgs) -> None:
        if not self._pads and args.request.deadline:
            # Without padding, each batch size is compiled separately.
            full = args.request.batch_size
            for size in {full, last_batch(len(args.samples.y), full, self.needs_large_batches)}:
                if (key := (args.spec, size)) not in self._compiled:
                    self._compile_step(key, args, size)
        super()._compile_for(args)

    def _trainer(self, args: TrainerArgs) -> LocalTrainer:
        spec, weights, samples, request, correction, anchor, previous = args
        stacked = StackedSamples(tuple(samples), {request.user: range(len(samples.y))})
        objective = self._objective_inputs(anchor or weights, samples, previous)
        lanes = self._lanes(spec, weights, [(request, correction)], anchor, objective)
        return JaxTrainer(self.learner, lanes, stacked)

    def _lanes(
        self,
        spec: StepSpec,
        weights: Weights,
        users: list[tuple[TrainRequest, Vector | None]],
        anchor: Weights | None = None,
        objective: ObjectiveInputs | None = None,
    ) -> Lanes:
        request, _ = users[0]
        padding = request.padding if self._pads else None
        count = padding.lanes if padding else 1
        users = users + [users[0]] * (count - len(users))
        if (last := self._last_transferred)[0] is not weights:
            trainable = [weights[position] for position in self.trainable.positions]
            self._last_transferred = last = weights, jax.device_put(trainable)
        start, state, corrections = last[1], [], []
        if self.learner.variables.state:
            rngs = (each.stream("dropout") for each, _ in users)
            state = _stacked(self.learner.from_weights(weights, rng)[1] for rng in rngs)
        if spec.correction:
            corrections = _stacked(self.trainable.split(c) for _, c in users if c is not None)
        anchor_values = self._inference_values(anchor).trainable if anchor else start
        inputs = StepInputs(
            self._tensor(Hyperparameters.vector(request)),
            anchor_values if spec.proximal else [],
            jax.device_put(corrections),
            self._frozen,
            objective,
        )
        carry = programs.initial_state(spec, count, start, state, self._initial_optimizer(spec))
        return Lanes(partial(self.programs.steps, spec), carry, inputs, padding, self._max_steps)

    def _score(self, values: Values, batches: EvalBatches) -> NDArray[np.float64]:
        # A custom loss or metric sees the whole batch, which therefore cannot be padded.
        is_custom = self.learner.properties.loss != "default" or self.learner.metrics.variables
        split, (x, y) = _powers_of_two if is_custom else _padded_rows, batches.samples
        pieces = [list(split(*span)) for span in itertools.pairwise(batches.bounds.tolist())]
        results = [[self.programs.evaluate(values, x[r], y[r]) for r, _ in each] for each in pieces]
        sums = [
            [
                np.r_[correct[:real].sum(), losses[:real].sum(dtype=np.float64), counters]
                for (correct, losses, counters), (_, real) in zip(result, each, strict=True)
            ]
            for result, each in zip(jax.device_get(results), pieces, strict=True)
        ]
        return np.array([np.sum(each, axis=0) for each in sums])

    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]:
        ((rows, real),) = _padded_rows(0, len(x))
        return np.asarray(self.programs.logits(values, x[rows]))[:real]

    def _gradient(
        self, values: Values, batch: TrainingSamples, objective: ObjectiveInputs | None
    ) -> list[Any]:
        if objective:
            # It may compute statistics over the batch, which splitting would change.
            return list(self.programs.gradient(values, Minibatch(*batch), objective))
        parts = []
        for rows, size in _powers_of_two(0, len(batch.y)):
            gradients = self.programs.gradient(values, Minibatch(*(a[rows] for a in batch)), None)
            parts.append([np.asarray(g) * np.float32(size / len(batch.y)) for g in gradients])
        return [sum(column) for column in zip(*parts, strict=True)]


def _stacked(lanes: Iterable[Weights]) -> Weights:
    return [np.stack(column) for column in zip(*lanes, strict=True)]


def _padded_rows(start: int, end: int) -> Iterator[tuple[NDArray[Any], int]]:
    """Yield a batch's row indices, padded to one of two sizes, and how many of them are real."""
    size = SMALL_EVALUATION_BATCH if end - start <= SMALL_EVALUATION_BATCH else EVALUATION_BATCH
    yield np.minimum(np.arange(start, start + size), end - 1), end - start


def _powers_of_two(start: int, end: int) -> Iterator[tuple[NDArray[Any], int]]:
    """Yield a batch's row indices in unpadded pieces, with their sizes. Each is a power of two."""
    while start < end:
        size = 1 << (end - start).bit_length() - 1
        yield np.arange(start, start + size), size
        start += size
