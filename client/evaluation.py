"""Scoring users on a node, and fine-tuning before that. Only sums and counts leave."""

from collections.abc import Iterable, Iterator

from fedpace.client.data import (
    TrainingSamples,
    testing_samples,
    training_samples,
    validation_samples,
)
from fedpace.client.engines.base import Engine
from fedpace.client.training import train
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.partition import personal_model
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.evaluation import (
    EvaluateRequest,
    FineTuning,
    MetricState,
    PersonalEvaluateRequest,
    Score,
    Scores,
)
from fedpace.common.protocol.messages import Padding, Request
from fedpace.common.protocol.training import padded_rows, steps_per_epoch
from fedpace.common.tasks import metrics
from fedpace.common.tasks.metrics import METRICS
from fedpace.common.tasks.registry import task_of


def evaluate(engine: Engine, dataset: Dataset, task: EvaluateRequest, weights: Weights) -> Scores:
    """Return the users' test and validation scores under those weights."""
    validating = task.users if task.validation else []
    held = (validation_samples(dataset, task, user) for user in validating)
    tested, schema = (testing_samples(dataset, user) for user in task.users), dataset.schema
    test, test_tally = score_users(engine, weights, tested, schema, task)
    validation, validation_tally = score_users(engine, weights, held, schema, task)
    return Scores(
        test=dict(zip(task.users, test, strict=True)),
        validation=dict(zip(validating, validation, strict=True)),
        test_tally=test_tally,
        validation_tally=validation_tally,
    )


def evaluate_personal(
    engine: Engine, dataset: Dataset, task: PersonalEvaluateRequest, request: Request
) -> Scores:
    """Return each user's scores under its personal model. One model is in memory at a time."""
    found, untrained = [], []
    for user in task.users:
        weights = personal_weights(engine, dataset, task, request, user)
        untrained += [user] * (weights is request.weights)
        found.append(evaluate(engine, dataset, task.model_copy(update={"users": [user]}), weights))
    return Scores(
        test={user: score for each in found for user, score in each.test.items()},
        validation={user: score for each in found for user, score in each.validation.items()},
        test_tally=MetricState.of(each.test_tally for each in found),
        validation_tally=MetricState.of(each.validation_tally for each in found),
        untrained=untrained,
    )


def personal_weights(
    engine: Engine, dataset: Dataset, task: PersonalEvaluateRequest, request: Request, user: str
) -> Weights:
    """Return the model by which a user is scored, which is the request's unless it has its own."""
    weights = personal_model(request.weights, task.model.personal, request.client_state.get(user))
    if not task.fine_tuning:
        return weights
    samples = training_samples(dataset, task, user, task.fine_tuning.like.class_weights)
    return fine_tune(engine, weights, task.fine_tuning, user, samples)


def score_users(
    engine: Engine,
    weights: Weights,
    users: Iterable[Samples],
    schema: Schema,
    request: EvaluateRequest,
) -> tuple[list[Score], MetricState]:
    """Return each user's score and their summed counts. The labels are given as stored."""
    task, seen = task_of(schema), []

    def recorded() -> Iterator[Samples]:
        for x, y in users:
            wanted = len(y) and task.needs_outputs(request.metric)
            seen.append((engine.outputs(weights, x) if wanted else None, y))
            yield Samples(x, schema.model_targets(y))

    scores, states = [], []
    for sums, (outputs, y) in zip(engine.score(weights, recorded()), seen, strict=True):
        is_compiled = len(y) and request.metric not in METRICS
        value = engine.metric_values(sums.counters)[request.metric] if is_compiled else None
        score = Score(samples=len(y), correct=sums.correct, loss_sum=sums.loss, value=value)
        extra = MetricState()
        if len(y):
            score, extra = task.assess(request.metric, score, outputs, y, request.guess)
        states.append(extra.model_copy(update={"counters": metrics.exact(sums.counters)}))
        scores.append(score)
    return scores, MetricState.of(states)


def fine_tune(
    engine: Engine, weights: Weights, settings: FineTuning, user: str, samples: TrainingSamples
) -> Weights:
    """Return the weights after a user has trained them on its own data."""
    if not (count := len(samples.y)):
        return weights
    batch_size = count if settings.batch_size == "full" else min(settings.batch_size, count)
    sizes = {
        "batch_size": batch_size,
        "steps": settings.epochs * steps_per_epoch(count, batch_size),
    }
    extra = {"user": user, "padding": Padding(rows=padded_rows(settings.batch_size, count))}
    return train(engine, weights, samples, settings.like.model_copy(update=sizes | extra))[0]
