"""One user's local training, on any engine. The clock decides only how many steps it takes."""

from collections.abc import Sequence

from fedpace.client.data import BatchOrder, TrainingSamples
from fedpace.client.engines.base import Engine, LocalTrainer
from fedpace.client.pace import run_paced
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.protocol.training import TrainRequest, TrainResult


def batch_order(engine: Engine, samples: int, task: TrainRequest) -> BatchOrder:
    return BatchOrder(samples, task.batch_size, task.stream("batches"), engine.needs_large_batches)


def train(
    engine: Engine,
    weights: Weights,
    samples: TrainingSamples,
    task: TrainRequest,
    correction: Vector | None = None,
    step_rate: float | None = None,
    beside: Sequence[LocalTrainer] = (),
) -> tuple[Weights, TrainResult]:
    """Those `beside` it take each batch too, within the same deadline."""
    order = batch_order(engine, len(samples.y), task)
    descent = engine.begin(weights, samples, task, correction)
    loss_sum, examples = 0.0, 0

    def advance(steps: int) -> None:
        nonlocal loss_sum, examples
        indices, sizes = order.take(steps)
        loss_sum = descent.step(indices, sizes)
        for other in beside:
            other.step(indices, sizes)
        examples += len(indices)

    steps, seconds = run_paced(advance, task.steps, task.deadline, step_rate)
    result = TrainResult(steps=steps, loss=loss_sum / max(1, examples), seconds=seconds)
    return descent.weights(), result
