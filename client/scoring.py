"""Scoring users on a node. Only sums and counts come out."""

from collections.abc import Iterable, Iterator

from client.engines.interface import Engine
from client.fine_tuning import fine_tuned
from client.holdings import training_samples, validation_samples
from common.data.dataset import Dataset
from common.data.samples import Samples
from common.data.schema import Schema
from common.model.sharing import Sharing
from common.model.weights import Weights
from common.protocol.envelopes import Question
from common.protocol.scoring import EvaluateTask, PersonalTask, Score, Scores, Tally
from common.tasks import counters
from common.tasks.choice import task_of
from common.tasks.metrics import METRICS


def evaluate(engine: Engine, dataset: Dataset, task: EvaluateTask, weights: Weights) -> Scores:
    validating = task.users if task.validation else []
    held = (validation_samples(dataset, task, user) for user in validating)
    tested, schema = (dataset.read(user, "test") for user in task.users), dataset.schema
    test, test_tally = score_users(engine, weights, tested, schema, task)
    validation, validation_tally = score_users(engine, weights, held, schema, task)
    return Scores(
        test=dict(zip(task.users, test, strict=True)),
        validation=dict(zip(validating, validation, strict=True)),
        test_tally=test_tally,
        validation_tally=validation_tally,
    )


def evaluate_own_models(
    engine: Engine, dataset: Dataset, task: PersonalTask, question: Question
) -> Scores:
    """One model is in memory at a time."""
    sharing, found, untrained = Sharing(engine.trainable, task.model.personal), [], []
    for user in task.users:
        weights = sharing.with_own(question.weights, question.belongings.get(user))
        if task.fine_tuning:
            samples = training_samples(dataset, task, user, task.fine_tuning.like.class_weights)
            weights = fine_tuned(engine, weights, task.fine_tuning, user, samples)
        untrained += [user] * (weights is question.weights)
        found.append(evaluate(engine, dataset, task.model_copy(update={"users": [user]}), weights))
    return Scores(
        test={user: score for each in found for user, score in each.test.items()},
        validation={user: score for each in found for user, score in each.validation.items()},
        test_tally=Tally.of(each.test_tally for each in found),
        validation_tally=Tally.of(each.validation_tally for each in found),
        untrained=untrained,
    )


def score_users(
    engine: Engine, weights: Weights, users: Iterable[Samples], schema: Schema, asked: EvaluateTask
) -> tuple[list[Score], Tally]:
    """The labels are as they are stored."""
    task, seen = task_of(schema), []

    def noted() -> Iterator[Samples]:
        for x, y in users:
            wanted = len(y) and task.needs_outputs(asked.metric)
            seen.append((engine.outputs(weights, x) if wanted else None, y))
            yield Samples(x, schema.model_targets(y))

    scores, tallies = [], []
    for sums, (outputs, y) in zip(engine.score(weights, noted()), seen, strict=True):
        is_compiled = len(y) and asked.metric not in METRICS
        value = engine.metric_values(sums.counters)[asked.metric] if is_compiled else None
        score = Score(samples=len(y), correct=sums.correct, loss_sum=sums.loss, value=value)
        if len(y):
            score, own = task.assess(asked.metric, score, outputs, y, asked.guess)
            tallies.append(own.model_copy(update={"counters": counters.exact(sums.counters)}))
        scores.append(score)
    return scores, Tally.of(tallies)
