"""A user's whole trip on a node: from the model that it is given to what it sends back."""

import time
from dataclasses import replace

from fedpace.client import training, uploads
from fedpace.client.data import TrainingSamples
from fedpace.client.engines.base import Engine
from fedpace.common.model.partition import PERSONAL_WEIGHTS, WeightPartition
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.tasks.base import Task


def make_trip(
    engine: Engine,
    learnt: Task,
    task: TrainRequest,
    question: Request,
    samples: TrainingSamples,
    step_rate: float | None,
    node_secret: bytes,
) -> Response:
    """Sends no arrays for work that the server would drop."""
    personal, throttle, beside = task.model.personal, task.throttle, []
    sharing = WeightPartition(engine.trainable, personal)
    own = sharing.with_own(question.weights, question.client_state.get(PERSONAL_WEIGHTS))
    if personal and personal.pull is not None:
        # Ditto: Li et al. 2021, arXiv:2012.04221.
        pulled = task.model_copy(update={"mu": personal.pull})
        beside.append(engine.begin(own, samples, pulled, None, question.weights))
    else:
        question = replace(question, weights=own)
    rates = step_rate and step_rate / (1 + len(beside)), throttle.step_rate if throttle else None
    slowest, correction = (
        min(filter(None, rates), default=None),
        sharing.widened(question.correction),
    )
    trained, result = training.train(
        engine, question.weights, samples, task, correction, slowest, beside
    )
    sends = result.steps == task.steps or (result.steps > 0 and task.send_partial)
    if throttle:
        time.sleep(throttle.link_seconds(sends))
    if not sends:
        return Response(result.model_copy(update={"loss": 0}) if task.fixed_point else result)
    if task.fixed_point:
        return uploads.masked_upload(question, trained, result, len(samples.y), node_secret)
    result = uploads.measured(engine, learnt, question, lambda: samples, lambda: trained, result)
    answer = uploads.upload(sharing, question, trained, result)
    if not personal:
        return answer
    kept = sharing.own(beside[0].weights() if beside else trained)
    return replace(answer, client_state={**answer.client_state, PERSONAL_WEIGHTS: kept})
