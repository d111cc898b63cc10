"""Evaluation on the nodes, and pooling their users' scores."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message

from common.config import Config
from common.contents import EvaluateTask, Score, Scores
from common.messages import EVALUATE, pack, unpack
from server.courier import reason_for
from server.notes import Notes
from server.roster import Roster


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    user_accuracy: dict[str, float]


def evaluation_messages(config: Config, roster: Roster, arrays: ArrayRecord) -> list[Message]:
    messages = []
    for slot in roster.slots:
        if slot.node is None or roster.absence(slot):
            continue
        users, workers = list(slot.survey.users), slot.hello.workers
        for worker in range(min(workers, len(users))):
            task = EvaluateTask(
                model=roster.model,
                seed=config.seed,
                users=users[worker::workers],
                validation=config.eval.validation,
            )
            messages.append(Message(pack(task, arrays), slot.node, EVALUATE))
    return messages


def pool(replies: Iterable[Message], roster: Roster, notes: Notes) -> Evaluation:
    test: dict[str, Score] = {}
    validation: dict[str, Score] = {}
    for reply in replies:
        if reply.has_error():
            notes.add(f"A node did not evaluate: {reason_for(reply)}")
            continue
        try:
            scores = unpack(reply, Scores)
        except ValueError:
            notes.add("A node's evaluation was malformed and is left out.")
            continue
        test |= scores.test
        validation |= scores.validation
    if roster.facts.keys() - test.keys():
        notes.add("Some evaluations miss users. The column test_samples says what each covered.")
    metrics = _pooled("test", test) | _pooled("validation", validation)
    accuracy = {
        user: score.correct / score.samples for user, score in test.items() if score.samples
    }
    if accuracy:
        metrics["test_samples"] = sum(score.samples for score in test.values())
        for percent in (10, 50, 90):
            value = np.percentile(list(accuracy.values()), percent)
            metrics[f"test_accuracy_p{percent}"] = float(value)
    return Evaluation(metrics, accuracy)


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
