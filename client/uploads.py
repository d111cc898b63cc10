"""What a user sends back once it has trained: its arrays, and any measures that were asked for."""

import math
import time
from collections.abc import Callable

import numpy as np

from fedpace.client.data import TrainingSamples
from fedpace.client.engines.base import Engine
from fedpace.client.secure import SecAggClient
from fedpace.client.training import batch_order
from fedpace.common.model.partition import WeightPartition
from fedpace.common.model.weights import Weights, join
from fedpace.common.protocol import compression
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.protocol.training import TrainRequest, TrainResult, weight_of
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import apply_masks
from fedpace.common.tasks.base import Task


def measured(
    engine: Engine,
    learnt: Task,
    question: Request,
    samples: Callable[[], TrainingSamples],
    trained: Callable[[], Weights],
    result: TrainResult,
) -> TrainResult:
    """The user's clock does not pay for measures, so their time is given apart."""
    task, start, found = _task_in(question), time.monotonic(), dict[str, float | None]()
    if task.inexactness:
        found["inexactness"] = _inexactness(engine, question.weights, trained(), samples(), task.mu)
    if task.loss_rms:
        x, y, *_ = samples()
        rows = np.unique(batch_order(engine, len(y), task).take(result.steps)[0])
        with np.errstate(all="ignore"):
            losses = learnt.sample_losses(engine.outputs(question.weights, x[rows]), y[rows])
            found["loss_rms"] = float(np.sqrt(np.square(losses).mean()))
    if not found:
        return result
    return result.model_copy(update=found | {"measuring_seconds": time.monotonic() - start})


def upload(
    sharing: WeightPartition, question: Request, whole: Weights, result: TrainResult
) -> Response:
    method, trainable, trained = (
        _task_in(question).compression,
        sharing.trainable,
        sharing.shared(whole),
    )
    if method.method == "none":
        return Response(result, trained)
    change = trainable.vector(trained) - trainable.vector(sharing.shared(question.weights))
    if RESIDUAL in question.client_state:
        change += question.client_state[RESIDUAL]
    encoded, kept = compression.encode(change, method), {}
    if method.error_feedback:
        kept[RESIDUAL] = change - compression.decode(encoded, trainable.size, method)
    return Response(result, encoded + trainable.others(trained), client_state=kept)


def masked_upload(
    question: Request, trained: Weights, result: TrainResult, samples: int, node_secret: bytes
) -> Response:
    """Nothing of the user's work is left outside the mask. A replay has none."""
    task = _task_in(question)
    how = task.fixed_point
    assert how
    with np.errstate(all="ignore"):
        change, loss = join(trained) - join(question.weights), result.loss
    if not (np.isfinite(change).all() and math.isfinite(loss)):
        if not how.clip:
            return Response(result.model_copy(update={"loss": math.nan}))
        # Its data must not decide whether there are users enough for the sum.
        change, loss = np.zeros_like(change), 0
    weight = weight_of(how.weighting, result.steps, samples, task.batch_size)
    values = fixed_point.encode(how, change, weight, loss)
    if task.masks:
        party = SecAggClient.again(node_secret, task.user, task.masks.keys)
        apply_masks(values, party.masks(task.masks.neighbours))
    return Response(result.model_copy(update={"loss": 0}), [values])


def _task_in(question: Request) -> TrainRequest:
    assert isinstance(question.content, TrainRequest)
    return question.content


def _inexactness(
    engine: Engine, start: Weights, end: Weights, samples: TrainingSamples, mu: float
) -> float | None:
    """FedProx's gamma: the share of the local objective's gradient that training left."""
    pull = mu * (engine.trainable.vector(end) - engine.trainable.vector(start))
    gradients = engine.gradient(start, samples), engine.gradient(end, samples) + pull
    before, after = (np.square(gradient, dtype=np.float64).sum() for gradient in gradients)
    return float(np.sqrt(after / before)) if before else None
