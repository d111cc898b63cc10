"""The `CohortEngine` that runs a Keras model on JAX."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fedpace.client.data import (
    EVALUATION_BATCH,
    EvalBatches,
    StackedSamples,
    TrainingSamples,
    last_batch,
)
from fedpace.client.engines.base import Lane, LocalTrainer
from fedpace.client.engines.jax import programs
from fedpace.client.engines.jax.programs import JaxStack, JaxTrainer, Lanes, in_turn
from fedpace.client.engines.keras_engine import KerasEngine
from fedpace.client.engines.local_step import Hyperparameters, StepInputs
from fedpace.common import environment
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.weights import Stack, Vector, Weights
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest

# More lanes than fill the card only wait for the largest of their users.
BUSY_BYTES = 3 * 2**30
SHORT_BATCH, USERS_A_TRANSFER, STEPS_A_CALL = 32, 256, 64


class JaxEngine(KerasEngine):
    def __init__(self, learner: Learner, engine_id: EngineId, pads: bool) -> None:
        super().__init__(learner, engine_id)
        self._device, self._pads = jax.devices()[0], pads
        self.on_gpu = self._device.platform == "gpu"
        hardware = self._device.device_kind if self.on_gpu else environment.cpu()
        self.platform = f"{hardware}, JAX {jax.__version__}"
        self.programs = programs.Programs(learner, pads)
        # On a CPU convolutions are many times slower inside a loop, and their steps need none.
        convolves = any("Conv" in type(layer).__name__ for layer in learner.model._flatten_layers())
        self._most_steps = STEPS_A_CALL if pads and not convolves else 1
        self._latest: tuple[Weights, list[Any]] = [], []

    def lanes_for(self, cohort: int, rows: int, fixed: bool) -> int:
        if not self._pads or fixed:
            return cohort if self._pads else 1
        room = min(BUSY_BYTES, free_bytes(self._device) // 2)
        calls = -(-cohort // max(1, room // lane_bytes(self.learner, rows)))
        return -(-cohort // calls)

    def keep(self, users: Iterable[tuple[str, TrainingSamples]]) -> StackedSamples | None:
        # Joining the pieces takes as much again.
        room, pieces = free_bytes(self._device) // 4, []
        spans: dict[str, range] = {}
        rest, count = iter(users), 0
        while group := list(itertools.islice(rest, USERS_A_TRANSFER)):
            piece = StackedSamples.of(group, count)
            room, count = room - piece.arrays[0].nbytes, count + len(piece.arrays[0])
            if room < 0:
                return None
            pieces.append(jax.device_put(piece.arrays))
            spans |= piece.spans
        return StackedSamples(tuple(map(jax.numpy.concatenate, zip(*pieces, strict=True))), spans)

    def train_together(
        self, weights: Weights, stock: StackedSamples, group: Sequence[Lane]
    ) -> tuple[Stack, list[float]]:
        recipe = self._recipe(group[0].task, stock.arrays, group[0].correction)
        lanes = self._lanes(recipe, weights, [(lane.task, lane.correction) for lane in group])
        losses = lanes.run(stock, [lane.task.user for lane in group], [g.plan for g in group])
        arrays = self.learner.in_order(lanes.carry.weights, lanes.carry.state)
        return JaxStack(arrays), list(map(in_turn, losses))

    def _shapes(self, padding: Padding) -> object:
        return padding if self._pads else None

    def begin(
        self,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None = None,
    ) -> LocalTrainer:
        if not self._pads and task.deadline:
            # Each size of batch is a program of its own, which the user's clock must not pay for.
            recipe = self._recipe(task, samples, correction)
            for size in {
                task.batch_size,
                last_batch(len(samples.y), task.batch_size, self.needs_large_batches),
            }:
                if (key := (recipe, size)) not in self._ready:
                    trial = self._descent(recipe, weights, samples, task, correction, anchor)
                    trial.step(np.arange(size), np.array([size]))
                    self._ready.add(key)
        return super().begin(weights, samples, task, correction, anchor)

    def _descent(
        self,
        recipe: StepSpec,
        weights: Weights,
        samples: TrainingSamples,
        task: TrainRequest,
        correction: Vector | None,
        anchor: Weights | None,
    ) -> LocalTrainer:
        stock = StackedSamples(tuple(samples), {task.user: range(len(samples.y))})
        lanes = self._lanes(
            recipe, weights, [(task, correction)], anchor, self._lesson(anchor or weights, samples)
        )
        return JaxTrainer(self.learner, lanes, stock)

    def _lanes(
        self,
        recipe: StepSpec,
        weights: Weights,
        users: list[tuple[TrainRequest, Vector | None]],
        anchor: Weights | None = None,
        lesson: ObjectiveInputs | None = None,
    ) -> Lanes:
        task, _ = users[0]
        count = task.padding.lanes if self._pads else 1
        users = users + [users[0]] * (count - len(users))
        if (latest := self._latest)[0] is not weights:
            trainable = [weights[position] for position in self.trainable.positions]
            self._latest = latest = weights, jax.device_put(trainable)
        state, terms = [], []
        if self.learner.variables.state:
            seeds = (each.stream("dropout") for each, _ in users)
            state = _stacked(self.learner.arrays(weights, each)[1] for each in seeds)
        if recipe.correction:
            terms = _stacked(self.trainable.split(c) for _, c in users if c is not None)
        pulling = self._evaluating(anchor).trainable if anchor else latest[1]
        rates, terms = self._tensor(Hyperparameters.of(task)), jax.device_put(terms)
        given = StepInputs(rates, pulling * recipe.proximal, terms, self._frozen, lesson)
        carry = programs.spread(recipe, count, latest[1], state, self._optimizer_at_rest(recipe))
        padding = task.padding if self._pads else None
        return Lanes(partial(self.programs.steps, recipe), carry, given, padding, self._most_steps)

    def _tensor(self, array: NDArray[Any]) -> Any:
        return jax.device_put(array)

    def _score(self, values: Values, bundle: EvalBatches) -> NDArray[np.float64]:
        # An own loss or metric sees the whole batch, so that cannot be padded.
        exact = self.learner.traits.loss != "default" or self.learner.metrics.variables
        cut, (x, y) = _in_powers_of_two if exact else _filled_up, bundle.samples
        pieces = [list(cut(*span)) for span in itertools.pairwise(bundle.bounds.tolist())]
        found = [[self.programs.assess(values, x[r], y[r]) for r, _ in each] for each in pieces]
        sums = [
            [
                np.r_[hits[:real].sum(), losses[:real].sum(dtype=np.float64), counters]
                for (hits, losses, counters), (_, real) in zip(results, each, strict=True)
            ]
            for results, each in zip(jax.device_get(found), pieces, strict=True)
        ]
        return np.array([np.sum(each, axis=0) for each in sums])

    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]:
        ((rows, real),) = _filled_up(0, len(x))
        return np.asarray(self.programs.logits(values, x[rows]))[:real]

    def _gradient(self, values: Values, batch: TrainingSamples) -> list[Any]:
        parts = [
            [np.asarray(part) * np.float32(real / len(batch.y)) for part in found]
            for rows, real in _in_powers_of_two(0, len(batch.y))
            for found in [self.programs.gradient(values, [part[rows] for part in batch])]
        ]
        return [sum(column) for column in zip(*parts, strict=True)]


def _stacked(lanes: Iterable[Weights]) -> Weights:
    return [np.stack(column) for column in zip(*lanes, strict=True)]


def _filled_up(start: int, end: int) -> Iterator[tuple[NDArray[Any], int]]:
    """Rows in one of two sizes, and how many of them are real."""
    size = SHORT_BATCH if end - start <= SHORT_BATCH else EVALUATION_BATCH
    yield np.minimum(np.arange(start, start + size), end - 1), end - start


def _in_powers_of_two(start: int, end: int) -> Iterator[tuple[NDArray[Any], int]]:
    """A batch in pieces of at most eight sizes, with no padding."""
    while start < end:
        size = 1 << (end - start).bit_length() - 1
        yield np.arange(start, start + size), size
        start += size


# What counts as free on a CPU, where lanes are only for trying them out.
CPU_BYTES = 2**30
# Moments, a gradient and a correction, and the results that wait to be summed.
COPIES_OF_WEIGHTS = 10


def free_bytes(device: Any) -> int:
    """JAX knows only its own allocations, so the driver is asked about other programs'."""
    if device.platform != "gpu":
        return CPU_BYTES
    driver, context, ordinal = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(ordinal), device.local_hardware_id)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    ours = device.memory_stats()
    return int(min(free.value + ours["pool_bytes"], ours["bytes_limit"]) - ours["bytes_in_use"])


def lane_bytes(learner: Learner, rows: int) -> int:
    """On the high side: all that the backward pass keeps, and as much again for its own use."""
    schema = learner.schema
    spec: Any = jax.ShapeDtypeStruct
    values = Values(*([spec(v.shape, v.dtype) for v in group] for group in learner.variables))
    batch = spec((rows, *schema.input_shape), schema.input_dtype), spec([rows], schema.target_dtype)

    def kept(values: Values, x: Any, y: Any) -> Any:
        def loss(trainable: list[Any]) -> Any:
            return learner.loss(values._replace(trainable=trainable), x, y, True)[0]

        return jax.vjp(loss, values.trainable)[1]

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    activations = size(jax.eval_shape(kept, values, *batch)) - size(values.frozen)
    return 2 * max(0, activations) + COPIES_OF_WEIGHTS * size(values.trainable)
