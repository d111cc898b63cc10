"""One user's local training, on any engine. The clock decides only how many steps it takes."""

import numpy as np

from client.batches import BatchOrder
from client.engines.interface import Engine
from client.pace import run_paced
from common.data.dataset import Samples
from common.model.weights import Vector, Weights
from common.protocol.messages import TrainResult, TrainTask
from common.seeding import stream


def batch_order(samples: int, task: TrainTask) -> BatchOrder:
    return BatchOrder(samples, task.batch_size, stream(task.seed, "batches", task.round, task.user))


def train(
    engine: Engine,
    weights: Weights,
    samples: Samples,
    task: TrainTask,
    correction: Vector | None = None,
    step_rate: float | None = None,
) -> tuple[Weights, TrainResult]:
    order = batch_order(len(samples.y), task)
    descent = engine.begin(weights, samples, task, correction)
    loss_sum, examples = 0.0, 0

    def advance(steps: int) -> None:
        nonlocal loss_sum, examples
        indices, sizes = order.take(steps)
        loss_sum = descent.step(indices, sizes)
        examples += len(indices)

    steps, seconds = run_paced(advance, task.steps, task.deadline, step_rate)
    result = TrainResult(steps=steps, loss=loss_sum / max(1, examples), seconds=seconds)
    return descent.weights(), result


def inexactness(
    engine: Engine, start: Weights, end: Weights, samples: Samples, mu: float
) -> float | None:
    """FedProx's gamma: the share of the local objective's gradient that training left."""
    pull = mu * (engine.trainable.vector(end) - engine.trainable.vector(start))
    gradients = engine.gradient(start, samples), engine.gradient(end, samples) + pull
    before, after = (np.square(gradient, dtype=np.float64).sum() for gradient in gradients)
    return float(np.sqrt(after / before)) if before else None
