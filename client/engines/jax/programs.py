"""The JAX engine's compiled programs. Training has a leading axis of lanes, one for each user."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import StackedSamples, padded
from fedpace.client.engines.base import BatchPlan, LocalTrainer
from fedpace.client.engines.local_step import StepInputs, TrainState, backward, train_step
from fedpace.common.model.learning.learner import Learner, Minibatch, ObjectiveInputs, Values
from fedpace.common.model.weights import Stack, Weights
from fedpace.common.protocol.messages import Padding, StepSpec

# A limit on the samples that are gathered for one call.
MAX_CHUNK_BYTES = 2**23


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    """Implement `local_step.Differentiate`."""
    return jax.grad(function, has_aux=True)(weights)


class Programs:
    """A model's jitted functions for training, evaluation, logits and gradients."""

    def __init__(self, learner: Learner, masked: bool) -> None:
        self.steps = jax.jit(partial(_steps, learner, masked), static_argnums=0, donate_argnums=1)
        self.evaluate, self.logits = jax.jit(learner.evaluate), jax.jit(learner.logits)
        self.gradient = jax.jit(partial(_gradient, learner))


def _steps(learner: Learner, masked: bool, spec: StepSpec, *arguments: Any) -> Any:
    """Run steps on batches indexed [step, lane, row]. A lane skips a batch of only padding."""
    carry, inputs, batches, (count, done) = arguments

    def lane(carry: TrainState, inputs: StepInputs, batch: tuple[Any, ...], step: Any) -> Any:
        used = Minibatch(*batch[:-1])._replace(mask=batch[-1] if masked else None)
        after, loss = train_step(learner, differentiate, spec, carry, inputs, used, step)
        return jax.tree.map(partial(jnp.where, batch[-1][0] > 0), after, carry), loss

    axes = StepInputs._make(0 if name == "correction" else None for name in StepInputs._fields)
    lanes = jax.vmap(lane, (0, axes, 0, None))

    def body(index: Any, before: tuple[TrainState, Any]) -> Any:
        batch = tuple(part[index] for part in batches)
        after, loss = lanes(before[0], inputs, batch, done + index + 1)
        return after, before[1].at[index].set(loss)

    start = carry, jnp.zeros(batches[-1].shape[:2])
    # A loop makes the host wait for its condition, so a single step runs without one.
    return body(0, start) if len(batches[-1]) == 1 else jax.lax.fori_loop(0, count, body, start)


def _gradient(
    learner: Learner, values: Values, batch: Minibatch, objective: ObjectiveInputs | None
) -> Any:
    return backward(learner, differentiate, values, batch, None, objective)[0]


@partial(jax.jit, static_argnums=(0, 1))
def initial_state(
    spec: StepSpec, lanes: int, weights: list[Any], state: list[Any], optimizer: list[Any]
) -> TrainState:
    """Return every lane's state before its first step. `state` has a lane axis already."""
    weights, optimizer = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), (weights, optimizer)
    )
    return TrainState.initial(spec, weights, state, optimizer)


@jax.jit
def _gather_on_device(arrays: tuple[Any, ...], rows: Any, mask: Any) -> tuple[Any, ...]:
    """Gather batches in a separate program, so that the data's size cannot change a step's bits."""
    return *(array[rows] for array in arrays), mask


@jax.jit
def _all_finite(arrays: list[Any]) -> Any:
    each = [jnp.isfinite(array).reshape(len(array), -1).all(axis=1) for array in arrays]
    return jnp.stack(each).all(axis=0)


@jax.jit
def _weighted_sum(sums: list[Any] | None, arrays: list[Any], weights: Any) -> Any:
    """Add the weighted lanes to the sums. Each product is exact in float64, so a fused multiply-add
    rounds as NumPy's two operations do."""

    def add(lane: Any, sums: list[Any]) -> list[Any]:
        terms = (array[lane].astype(jnp.float64) * weights[lane] for array in arrays)
        return [s + jnp.where(weights[lane] > 0, t, 0) for s, t in zip(sums, terms, strict=True)]

    start = sums or [jnp.zeros(array.shape[1:], jnp.float64) for array in arrays]
    return jax.lax.fori_loop(0, len(weights), add, start, unroll=min(len(weights), 10))


class Lanes:
    """The training state of several users, which advance side by side.

    Every call has the same shape however many lanes are in use, so a user's bytes do not depend on
    the others. Without padding, a call is one step of one lane, compiled for each batch size.
    """

    def __init__(
        self,
        steps: Callable[..., Any],
        carry: TrainState,
        inputs: StepInputs,
        padding: Padding | None,
        max_steps: int,
    ) -> None:
        self._steps, self.carry, self._inputs, self._padding = steps, carry, inputs, padding
        self._max_steps, self._done = max_steps, 0

    def run(
        self, samples: StackedSamples, users: Sequence[str], plans: Sequence[BatchPlan]
    ) -> list[Any]:
        """Run each user's plan, and return its loss in each step, summed over the batch."""
        lanes, longest = len(self.carry.weights[0]), max(len(sizes) for _, sizes in plans)
        rows = self._padding.rows if self._padding else int(plans[0][1].max())
        step_bytes = lanes * rows * samples.arrays[0].nbytes // len(samples.arrays[0])
        chunk = max(1, min(self._max_steps, MAX_CHUNK_BYTES // step_bytes))
        plan = np.full((-(-longest // chunk) * chunk, lanes, rows), -1, np.int32)
        for lane, lane_plan in enumerate(plans):
            plan[:, lane] = padded(*lane_plan, len(plan), rows)
        mask, indices = (plan >= 0).astype(np.float32), np.maximum(plan, 0)
        offsets = [[samples.spans[user].start] for user in users]
        indices[:, : len(users)] += np.array(offsets, np.int32)

        chunk_losses = []
        for first in range(0, longest, chunk):
            part = np.s_[first : first + chunk, :, : rows if self._padding else plans[0][1][first]]
            counts = np.array([min(chunk, longest - first), self._done + first], np.int32)
            batches = _gather(samples, indices[part], mask[part])
            self.carry, losses = self._steps(self.carry, self._inputs, batches, counts)
            chunk_losses.append(losses)
        self._done += longest
        losses = np.concatenate(jax.device_get(chunk_losses)).astype(np.float64)
        with np.errstate(invalid="ignore"):
            return [losses[: len(sizes), lane] * sizes for lane, (_, sizes) in enumerate(plans)]


def _gather(samples: StackedSamples, indices: NDArray[np.int32], mask: Any) -> Any:
    if isinstance(samples.arrays[0], np.ndarray):
        return *(array[indices] for array in samples.arrays), mask
    return _gather_on_device(samples.arrays, indices, mask)


class JaxTrainer(LocalTrainer):
    """A trainer for one user, in the first lane."""

    def __init__(self, learner: Learner, lanes: Lanes, samples: StackedSamples) -> None:
        self._learner, self._lanes, self._samples, self._loss_sum = learner, lanes, samples, 0.0

    @override
    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        (losses,) = self._lanes.run(self._samples, list(self._samples.spans), [(indices, sizes)])
        self._loss_sum = sequential_sum(losses, self._loss_sum)
        return self._loss_sum

    @override
    def weights(self) -> Weights:
        arrays = self._learner.to_weights(self._lanes.carry.weights, self._lanes.carry.state)
        return [
            np.asarray(np.asarray(array if len(array) == 1 else array[:1])[0]) for array in arrays
        ]


def sequential_sum(losses: Any, start: float = 0) -> float:
    """Sum from left to right, so that splitting steps into calls cannot change the result."""
    with np.errstate(invalid="ignore"):
        return float(np.r_[start, losses].cumsum()[-1])


class JaxStack(Stack):
    """The trained weights of one call, which stay on the device until they are fetched."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        self.finite = np.asarray(_all_finite(arrays))

    @override
    def fetch(self, lane: int) -> Weights:
        return [np.asarray(array[lane]) for array in self._on_host]

    @override
    def add_to(self, sums: list[Any], weights: dict[int, int]) -> list[Any]:
        factors = np.zeros(len(self.finite))
        factors[list(weights)] = list(weights.values())
        with jax.enable_x64():
            return list(_weighted_sum(sums or None, self._arrays, factors))

    @cached_property
    def _on_host(self) -> Weights:
        return list(jax.device_get(self._arrays))
