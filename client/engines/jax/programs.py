"""What the JAX engine compiles. Training has a leading axis of lanes, with a user in each."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from numpy.typing import NDArray

from fedpace.client.data import StackedSamples, padded
from fedpace.client.engines.local_step import Minibatch, StepInputs, TrainState, advance, backward
from fedpace.common.model.learning.learner import Learner, Values
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.messages import Padding, StepSpec


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    return jax.grad(function, has_aux=True)(weights)


class Programs:
    def __init__(self, learner: Learner, masked: bool) -> None:
        self.steps = jax.jit(partial(_steps, learner, masked), static_argnums=0, donate_argnums=1)
        self.assess, self.logits = jax.jit(learner.assess), jax.jit(learner.logits)
        self.gradient = jax.jit(partial(_gradient, learner))


def _steps(learner: Learner, masked: bool, recipe: StepSpec, *inputs: Any) -> Any:
    """Takes batches as [step, lane, row]. A lane whose batch is all padding stands still."""
    carry, given, batches, (count, done) = inputs

    def lane(carry: TrainState, given: StepInputs, batch: tuple[Any, ...], number: Any) -> Any:
        used = Minibatch(*batch[:-1])._replace(mask=batch[-1] if masked else None)
        after, loss = advance(learner, differentiate, recipe, carry, given, used, number)
        return jax.tree.map(partial(jnp.where, batch[-1][0] > 0), after, carry), loss

    shared = StepInputs._make(0 if name == "correction" else None for name in StepInputs._fields)
    lanes = jax.vmap(lane, (0, shared, 0, None))

    def step(index: Any, before: tuple[TrainState, Any]) -> Any:
        batch = tuple(part[index] for part in batches)
        after, loss = lanes(before[0], given, batch, done + index + 1)
        return after, before[1].at[index].set(loss)

    start = carry, jnp.zeros(batches[-1].shape[:2])
    # A loop makes the host wait for its condition, so a single step does without.
    return step(0, start) if len(batches[-1]) == 1 else jax.lax.fori_loop(0, count, step, start)


def _gradient(learner: Learner, values: Values, samples: list[Any]) -> Any:
    return backward(learner, differentiate, values, Minibatch(*samples), None)[0]


@partial(jax.jit, static_argnums=(0, 1))
def spread(
    recipe: StepSpec, lanes: int, weights: list[Any], state: list[Any], optimizer: list[Any]
) -> TrainState:
    weights, optimizer = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), (weights, optimizer)
    )
    return TrainState.at_rest(recipe, weights, state, optimizer)


@jax.jit
def gather(arrays: tuple[Any, ...], rows: Any, mask: Any) -> tuple[Any, ...]:
    """A program of its own, so that the size of the data can never change a step's arithmetic."""
    return *(array[rows] for array in arrays), mask


@jax.jit
def all_finite(arrays: list[Any]) -> Any:
    each = [jnp.isfinite(array).reshape(len(array), -1).all(axis=1) for array in arrays]
    return jnp.stack(each).all(axis=0)


@jax.jit
def weighted_sum(sums: list[Any] | None, arrays: list[Any], weights: Any) -> Any:
    """Each product is exact in float64, so a fused multiply-add rounds as NumPy's two steps do."""

    def add(lane: Any, sums: list[Any]) -> list[Any]:
        terms = (array[lane].astype(jnp.float64) * weights[lane] for array in arrays)
        return [s + jnp.where(weights[lane] > 0, t, 0) for s, t in zip(sums, terms, strict=True)]

    start = sums or [jnp.zeros(array.shape[1:], jnp.float64) for array in arrays]
    return jax.lax.fori_loop(0, len(weights), add, start, unroll=min(len(weights), 10))


# The samples that are gathered for one call.
GATHERED_BYTES = 2**23

Plan = tuple[NDArray[np.int64], NDArray[np.int64]]
"""A user's sample indices end to end, and each step's batch size."""


class Lanes:
    """Every call has the same shape however many lanes are in use, so a user's bytes do not depend
    on who trains beside it."""

    def __init__(
        self,
        steps: Callable[..., Any],
        carry: TrainState,
        given: StepInputs,
        padding: Padding | None,
        most_steps: int,
    ) -> None:
        """Without padding there is one lane and one step a call, compiled for each batch size."""
        self._steps, self.carry, self._given, self._padding = steps, carry, given, padding
        self._most_steps, self._done = most_steps, 0

    def run(self, stock: StackedSamples, users: Sequence[str], plans: Sequence[Plan]) -> list[Any]:
        """Gives each user's loss in each step, summed over the batch."""
        lanes, most = len(self.carry.weights[0]), max(len(sizes) for _, sizes in plans)
        rows = self._padding.rows if self._padding else int(plans[0][1].max())
        step_bytes = lanes * rows * stock.arrays[0].nbytes // len(stock.arrays[0])
        chunk = max(1, min(self._most_steps, GATHERED_BYTES // step_bytes))
        plan = np.full((-(-most // chunk) * chunk, lanes, rows), -1, np.int32)
        for lane, (indices, sizes) in enumerate(plans):
            plan[:, lane] = padded(indices, sizes, len(plan), rows)
        mask, places = (plan >= 0).astype(np.float32), np.maximum(plan, 0)
        places[:, : len(users)] += np.array([[stock.spans[user].start] for user in users], np.int32)

        found = []
        for first in range(0, most, chunk):
            part = np.s_[first : first + chunk, :, : rows if self._padding else plans[0][1][first]]
            numbers = np.array([min(chunk, most - first), self._done + first], np.int32)
            batches = _gathered(stock, places[part], mask[part])
            self.carry, losses = self._steps(self.carry, self._given, batches, numbers)
            found.append(losses)
        self._done += most
        losses = np.concatenate(jax.device_get(found)).astype(np.float64)
        with np.errstate(invalid="ignore"):
            return [losses[: len(sizes), lane] * sizes for lane, (_, sizes) in enumerate(plans)]


def _gathered(stock: StackedSamples, places: NDArray[np.int32], mask: Any) -> Any:
    if isinstance(stock.arrays[0], np.ndarray):
        return *(array[places] for array in stock.arrays), mask
    return gather(stock.arrays, places, mask)


class JaxTrainer:
    """One user's, in the first lane."""

    def __init__(self, learner: Learner, lanes: Lanes, stock: StackedSamples) -> None:
        self._learner, self._lanes, self._stock, self._loss_sum = learner, lanes, stock, 0.0

    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        (losses,) = self._lanes.run(self._stock, list(self._stock.spans), [(indices, sizes)])
        self._loss_sum = in_turn(losses, self._loss_sum)
        return self._loss_sum

    def weights(self) -> Weights:
        arrays = self._learner.in_order(self._lanes.carry.weights, self._lanes.carry.state)
        return [
            np.asarray(np.asarray(array if len(array) == 1 else array[:1])[0]) for array in arrays
        ]


def in_turn(losses: Any, before: float = 0) -> float:
    """A sum that is the same however the steps were cut into calls."""
    with np.errstate(invalid="ignore"):
        return float(np.r_[before, losses].cumsum()[-1])


class JaxStack:
    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        self.finite = np.asarray(all_finite(arrays))

    def fetch(self, lane: int) -> Weights:
        return [np.asarray(array[lane]) for array in self._on_host]

    def add_to(self, sums: list[Any], weights: dict[int, int]) -> list[Any]:
        factors = np.zeros(len(self.finite))
        factors[list(weights)] = list(weights.values())
        with jax.enable_x64():
            return list(weighted_sum(sums or None, self._arrays, factors))

    @cached_property
    def _on_host(self) -> Weights:
        return list(jax.device_get(self._arrays))
