"""One user's local training, on any engine. The clock decides only how many steps it takes."""

import math
import time
from collections.abc import Callable, Sequence

from fedpace.client.data import BatchOrder, PoissonBatches, TrainingSamples
from fedpace.client.engines.base import Engine, LocalTrainer
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.training import TrainRequest, TrainResult, steps_within

# Long enough to make a call's overhead small, short enough that a deadline is not overshot.
CHUNK_SECONDS = 0.05
# Bounds the index array of one call.
CHUNK_STEPS = 4096


def batch_order(engine: Engine, samples: int, task: TrainRequest) -> BatchOrder:
    """Return the order in which a trip takes its user's samples."""
    return BatchOrder(samples, task.batch_size, task.stream("batches"), engine.needs_large_batches)


def train(
    engine: Engine,
    weights: Weights,
    samples: TrainingSamples,
    task: TrainRequest,
    correction: Vector | None = None,
    step_rate: float | None = None,
    beside: Sequence[LocalTrainer] = (),
    previous: Weights | None = None,
) -> tuple[Weights, TrainResult]:
    """Train one user, and return its weights and its report. The trainers `beside` it take each
    batch too, within the same deadline."""
    order: BatchOrder | PoissonBatches
    if task.dp_sgd:
        batches, noise = (
            CipherStream(None if task.dp_sgd.is_secret else task.stream(purpose).bytes(16))
            for purpose in ("batches", "noise")
        )
        order = PoissonBatches(len(samples.y), task.batch_size, batches)
        trainer = engine.begin_private(weights, samples, task, correction, noise)
    else:
        order = batch_order(engine, len(samples.y), task)
        trainer = engine.begin(weights, samples, task, correction, None, previous)
    loss_sum, examples = 0.0, 0

    def advance(steps: int) -> None:
        nonlocal loss_sum, examples
        indices, sizes = order.take(steps)
        loss_sum = trainer.step(indices, sizes)
        for other in beside:
            other.step(indices, sizes)
        examples += len(indices)

    steps, seconds = run_paced(advance, task.steps, task.deadline, step_rate)
    result = TrainResult(steps=steps, loss=loss_sum / max(1, examples), seconds=seconds)
    return trainer.weights(), result


def run_paced(
    advance: Callable[[int], None], steps: int, deadline: float | None, step_rate: float | None
) -> tuple[int, float]:
    """Call `advance` with chunks of steps. Return the steps done and the seconds taken.

    No step starts after the deadline. Under a throttle, k steps take k / step_rate seconds, so
    any machine that keeps up does exactly deadline * step_rate of them.
    """
    start = time.monotonic()
    end = start + (deadline or math.inf)
    allowed = steps
    if step_rate and deadline:
        allowed = min(steps, steps_within(deadline, step_rate))
    done, chunk = 0, 1 if deadline else CHUNK_STEPS
    while done < allowed and (before := time.monotonic()) < end:
        if step_rate:
            chunk = min(chunk, math.ceil(step_rate * CHUNK_SECONDS))
        chunk = min(chunk, allowed - done)
        advance(chunk)
        done += chunk
        now = time.monotonic()
        if deadline:
            affordable = min(CHUNK_SECONDS, (end - now) / 2) * chunk / (now - before)
            chunk = max(1, min(int(affordable), CHUNK_STEPS))
        if step_rate and done < allowed:
            # One chunk ahead of the throttle, so that a late wake-up costs no step.
            _sleep_until(start + done / step_rate - CHUNK_SECONDS)
    if step_rate:
        _sleep_until(min(end, start + steps / step_rate))
    return done, time.monotonic() - start


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))
