"""DP-SGD on any Keras backend. A Poisson batch may have any size, so it is taken in pieces of one
size, and one compiled loop serves every step."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import TrainingSamples, aligned
from fedpace.client.engines.base import LocalTrainer
from fedpace.client.engines.clipping import ClippedSum
from fedpace.client.engines.local_step import StepInputs, TrainState, apply_gradients
from fedpace.common.model.learning.learner import Learner, Minibatch, Values
from fedpace.common.model.weights import Weights
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.messages import StepSpec
from fedpace.common.protocol.training import TrainRequest

# Limits on the steps of one call, and on the bytes of their noise and of their samples.
MAX_CHUNK_STEPS, MAX_CHUNK_BYTES = 32, 2**23


def private_steps(
    learner: Learner, clipped_sum: ClippedSum, spec: StepSpec, *arguments: Any
) -> TrainState:
    """Take some steps. Step i has the pieces from bounds[i] to bounds[i + 1], and noise[i]."""
    carry, inputs, pieces, bounds, noise, scalars = arguments
    clip, deviation, batch_size, count, done = ops.unstack(scalars)
    # They come as floats, since XLA would compile again for each value of an integer loop bound.
    bounds, count, done = (ops.cast(each, "int32") for each in (bounds, count, done))
    ends = np.cumsum([0, *(math.prod(weight.shape) for weight in carry.weights)]).tolist()

    def piece_sums(piece: Any, weights: list[Any], state: list[Any]) -> Any:
        *parts, mask = (_at(part, piece) for part in pieces)
        batch = Minibatch(*parts)._replace(mask=mask)
        return clipped_sum(Values(weights, state, inputs.frozen), batch, spec, clip)

    def step(index: Any, carry: TrainState) -> TrainState:
        def add_piece(piece: Any, before: Any) -> Any:
            sums, state = piece_sums(piece, carry.weights, before[1])
            return [total + each for total, each in zip(before[0], sums, strict=True)], state

        # The first piece is usually the only one, and outside the loop its sums are not copied.
        start, end, draws = _at(bounds, index), _at(bounds, index + 1), _at(noise, index)
        first = piece_sums(start, carry.weights, carry.state)
        sums, state = ops.fori_loop(start + 1, end, add_piece, first)
        gradients = [
            ops.cast(
                (total + deviation * ops.reshape(draws[a:b], weight.shape)) / batch_size,
                weight.dtype,
            )
            for total, weight, (a, b) in zip(sums, carry.weights, pairwise(ends), strict=True)
        ]
        after = carry._replace(state=state)
        return apply_gradients(learner, spec, after, inputs, gradients, done + index + 1)

    result: TrainState = ops.fori_loop(0, count, step, carry)
    return result


def _at(array: Any, index: Any) -> Any:
    """Gather a row, since XLA would compile a slice again for each value of its index."""
    return ops.take(array, index, axis=0)


class PrivateTrainer(LocalTrainer):
    """A trainer that draws the noise on the host, and passes it to `private_steps` in chunks."""

    def __init__(
        self,
        learner: Learner,
        run: Callable[..., TrainState],
        start: tuple[TrainState, StepInputs],
        samples: TrainingSamples,
        request: TrainRequest,
        rows: int,
        noise: CipherStream,
    ) -> None:
        terms = request.dp_sgd
        assert terms
        self._learner, self._run, self._samples, self._noise = learner, run, samples, noise
        (self._carry, self._inputs), self._rows, self._done = start, rows, 0
        self._scalars = terms.clip, terms.clip * terms.noise_multiplier, request.batch_size
        size, mean = learner.trainable.size, request.batch_size
        step_bytes = max(4 * size, mean * samples.x[0].nbytes)
        self._chunk = max(1, min(MAX_CHUNK_STEPS, MAX_CHUNK_BYTES // step_bytes))
        # Room for a chunk's usual pieces and for one very large batch.
        self._room = self._chunk * -(-mean // rows) + -(-(8 * math.isqrt(mean) + 16) // rows)
        self._draws = [aligned((self._chunk, size), np.float32) for _ in range(2)]
        # With no steps, so that compiling counts against no deadline.
        self._call([], self._draws[0])

    @override
    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        chunks = list(self._chunks(np.split(indices, sizes.cumsum()[:-1])))
        draws = self._draw(self._draws[0], len(chunks[0]))
        # The noise costs more than the step, so another thread draws the next chunk's meanwhile.
        with ThreadPoolExecutor(1) as thread:
            for index, (chunk, later) in enumerate(pairwise([*chunks, []])):
                coming = thread.submit(self._draw, self._draws[1 - index % 2], len(later))
                self._call(chunk, draws)
                draws = coming.result()
        return 0

    @override
    def weights(self) -> Weights:
        return list(
            map(np.asarray, self._learner.to_weights(self._carry.weights, self._carry.state))
        )

    def _pieces(self, batch: NDArray[np.int64]) -> int:
        return max(1, -(-len(batch) // self._rows))

    def _chunks(self, batches: list[NDArray[np.int64]]) -> Iterator[list[NDArray[np.int64]]]:
        # The first chunk is short, since nothing else can be done while its noise is drawn.
        chunk, pieces, most = list[NDArray[np.int64]](), 0, -(-self._chunk // 4)
        for batch in batches:
            pieces += self._pieces(batch)
            if len(chunk) == most or (chunk and pieces > self._room):
                yield chunk
                chunk, pieces, most = [], self._pieces(batch), self._chunk
            chunk.append(batch)
        yield chunk

    def _draw(self, draws: NDArray[np.float32], steps: int) -> NDArray[np.float32]:
        for row in draws[:steps]:
            self._noise.fill_normal(row)
        return draws

    def _call(self, batches: list[NDArray[np.int64]], draws: NDArray[np.float32]) -> None:
        starts = np.cumsum([0, *map(self._pieces, batches)])
        plan = np.full((max(self._room, starts[-1]), self._rows), -1)
        for batch, start in zip(batches, starts, strict=False):
            plan[start:].reshape(-1)[: len(batch)] = batch
        mask = (plan >= 0).astype(np.float32)
        pieces = [*(part[np.maximum(plan, 0)] for part in self._samples), mask]
        bounds = np.resize(starts, self._chunk + 1).astype(np.float32)
        scalars = np.array([*self._scalars, len(batches), self._done], np.float32)
        self._carry = self._run(self._carry, self._inputs, pieces, bounds, draws, scalars)
        self._done += len(batches)
