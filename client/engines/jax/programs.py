"""What the JAX engine compiles. Training has a leading axis of lanes, with a user in each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp

from client.engines.local_step import Carry, Given, Minibatch, advance, backward
from common.model.learning.learner import Learner, Values
from common.protocol.models import Recipe


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    return jax.grad(function, has_aux=True)(weights)


class Programs:
    def __init__(self, learner: Learner, masked: bool) -> None:
        self.steps = jax.jit(partial(_steps, learner, masked), static_argnums=0, donate_argnums=1)
        self.assess, self.logits = jax.jit(learner.assess), jax.jit(learner.logits)
        self.gradient = jax.jit(partial(_gradient, learner))


def _steps(learner: Learner, masked: bool, recipe: Recipe, *inputs: Any) -> Any:
    """Takes batches as [step, lane, row]. A lane whose batch is all padding stands still."""
    carry, given, batches, (count, done) = inputs

    def lane(carry: Carry, given: Given, batch: tuple[Any, ...], number: Any) -> Any:
        used = Minibatch(*batch[:-1])._replace(mask=batch[-1] if masked else None)
        after, loss = advance(learner, differentiate, recipe, carry, given, used, number)
        return jax.tree.map(partial(jnp.where, batch[-1][0] > 0), after, carry), loss

    shared = Given._make(0 if name == "correction" else None for name in Given._fields)
    lanes = jax.vmap(lane, (0, shared, 0, None))

    def step(index: Any, before: tuple[Carry, Any]) -> Any:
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
    recipe: Recipe, lanes: int, weights: list[Any], state: list[Any], optimizer: list[Any]
) -> Carry:
    weights, optimizer = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), (weights, optimizer)
    )
    return Carry.at_rest(recipe, weights, state, optimizer)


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
