"""One user's local training, on any engine. The clock decides only how many steps it takes."""

from collections.abc import Sequence

from client.batches import BatchOrder, TrainingSamples
from client.engines.interface import Descent, Engine
from client.pace import run_paced
from common.model.weights import Vector, Weights
from common.protocol.training import TrainResult, TrainTask


def batch_order(engine: Engine, samples: int, task: TrainTask) -> BatchOrder:
    return BatchOrder(samples, task.batch_size, task.stream("batches"), engine.needs_large_batches)


def train(
    engine: Engine,
    weights: Weights,
    samples: TrainingSamples,
    task: TrainTask,
    correction: Vector | None = None,
    step_rate: float | None = None,
    beside: Sequence[Descent] = (),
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
