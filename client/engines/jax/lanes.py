"""Users' training under way on JAX, side by side, and its results."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from client.batches import Stock, padded
from client.engines.jax import programs
from client.engines.local_step import Carry, Given
from common.model.learning.learner import Learner
from common.model.weights import Weights
from common.protocol.models import Padding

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
        carry: Carry,
        given: Given,
        padding: Padding | None,
        most_steps: int,
    ) -> None:
        """Without padding there is one lane and one step a call, compiled for each batch size."""
        self._steps, self.carry, self._given, self._padding = steps, carry, given, padding
        self._most_steps, self._done = most_steps, 0

    def run(self, stock: Stock, users: Sequence[str], plans: Sequence[Plan]) -> list[Any]:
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


def _gathered(stock: Stock, places: NDArray[np.int32], mask: Any) -> Any:
    if isinstance(stock.arrays[0], np.ndarray):
        return *(array[places] for array in stock.arrays), mask
    return programs.gather(stock.arrays, places, mask)


class JaxDescent:
    """One user's, in the first lane."""

    def __init__(self, learner: Learner, lanes: Lanes, stock: Stock) -> None:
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
        self.finite = np.asarray(programs.all_finite(arrays))

    def fetch(self, lane: int) -> Weights:
        return [np.asarray(array[lane]) for array in self._on_host]

    def add_to(self, sums: list[Any], weights: dict[int, int]) -> list[Any]:
        factors = np.zeros(len(self.finite))
        factors[list(weights)] = list(weights.values())
        with jax.enable_x64():
            return list(programs.weighted_sum(sums or None, self._arrays, factors))

    @cached_property
    def _on_host(self) -> Weights:
        return list(jax.device_get(self._arrays))
