"""Evaluation on the nodes, and pooling their users' scores."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from common.model.weights import Weights
from common.protocol.envelopes import Answer, Question
from common.protocol.messages import EvaluateTask, Score, Scores
from server.federation import Federation
from server.nodes.courier import Reply
from server.nodes.roster import Request, Roster
from server.rounds.dissimilarity import dissimilarity


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    user_accuracy: dict[str, float]
    warnings: list[str] = field(default_factory=list)


def evaluate(federation: Federation, weights: Weights, roster: Roster) -> Evaluation:
    measured = measures(federation, weights, roster)
    asked = requests(federation, weights, roster)
    return pool(federation, roster.exchange(asked, federation.config.nodes.timeout), measured)


def measures(federation: Federation, weights: Weights, roster: Roster) -> dict[str, float]:
    """Those that the config asks for, which take questions of their own."""
    wanted = federation.config.measure.dissimilarity
    value = dissimilarity(federation, weights, roster) if wanted else None
    return {} if value is None else {"dissimilarity": value}


def requests(federation: Federation, weights: Weights, roster: Roster) -> list[Request]:
    """One for each worker of each node that is there."""
    config, found = federation.config, []
    for slot in federation.population.slots:
        users, workers = list(slot.survey.users), slot.hello.workers
        for worker in range(0 if roster.absence(slot) else min(workers, len(users))):
            task = EvaluateTask(
                model=federation.population.model,
                seed=config.seed,
                users=users[worker::workers],
                validation=config.eval.validation,
            )
            found.append(Request(slot, Question(task, weights)))
    return found


def pool(
    federation: Federation, replies: Iterable[Reply], measured: dict[str, float]
) -> Evaluation:
    test: dict[str, Score] = {}
    validation: dict[str, Score] = {}
    warnings = []
    for _, body, _ in replies:
        if isinstance(body, Answer):
            assert isinstance(body.content, Scores)
            test |= body.content.test
            validation |= body.content.validation
        else:
            warnings.append(f"A node did not evaluate: {body.reason}")
    if federation.population.facts.keys() - test.keys():
        warnings.append(
            "Some evaluations miss users. The column test_samples says what each covered."
        )
    metrics = _pooled("test", test) | _pooled("validation", validation)
    accuracy = {
        user: score.correct / score.samples for user, score in test.items() if score.samples
    }
    if accuracy:
        metrics["test_samples"] = sum(score.samples for score in test.values())
        for percent in (10, 50, 90):
            value = np.percentile(list(accuracy.values()), percent)
            metrics[f"test_accuracy_p{percent}"] = float(value)
    return Evaluation(metrics | measured, accuracy, warnings)


def _pooled(split: str, scores: dict[str, Score]) -> dict[str, float]:
    samples = sum(score.samples for score in scores.values())
    if not samples:
        return {}
    # Sorted, so the sum does not depend on which node answered first.
    loss_sum = sum(scores[user].loss_sum for user in sorted(scores))
    return {
        f"{split}_accuracy": sum(score.correct for score in scores.values()) / samples,
        f"{split}_loss": loss_sum / samples,
    }
