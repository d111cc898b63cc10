"""Evaluation on the nodes, and pooling their users' scores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedpace.common.model.weights import Weights
from fedpace.common.protocol.evaluation import (
    EvaluateRequest,
    FineTuning,
    MetricState,
    PersonalEvaluateRequest,
    Score,
    Scores,
)
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.tasks import metrics
from fedpace.common.tasks.base import Pooled
from fedpace.common.tasks.metrics import ACCURACY, PERCENTILES, Metric, column
from fedpace.server.federation import Federation
from fedpace.server.nodes.courier import Reply
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.rounds.client_state import Lockers
from fedpace.server.rounds.dissimilarity import dissimilarity
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import Shelves
from fedpace.server.storage.tables import UNTRAINED

# Of users' own weights, in one message.
CARRIED_BYTES = 2**24
USERS_A_MESSAGE = 10_000


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Under their names in rounds.csv."""
    users: dict[str, dict[str, float]]
    """Each user's own scores, under their names in users.csv."""
    warnings: list[str] = field(default_factory=list)
    guess: float | None = None
    """What always guessing the commonest class, or the mean, scores on the test samples."""
    resolution: float | None = None

    @property
    def user_accuracy(self) -> dict[str, float]:
        return _column(self.users, ACCURACY)


def evaluate(federation: Federation, state: ServerState, roster: NodeRegistry) -> Evaluation:
    measured = measures(federation, state.weights, roster)
    asked = requests(federation, state, roster)
    return pool(federation, roster.exchange(asked, federation.config.nodes.timeout), measured)


def measures(federation: Federation, weights: Weights, roster: NodeRegistry) -> dict[str, float]:
    """Those that the config asks for, which take questions of their own."""
    wanted = federation.config.measure.dissimilarity
    value = dissimilarity(federation, weights, roster) if wanted else None
    return {} if value is None else {"dissimilarity": value}


def requests(federation: Federation, state: ServerState, roster: NodeRegistry) -> list[NodeRequest]:
    """One for each worker of each node that is there, and more for many users or own models."""
    config, population, found = federation.config, federation.population, []
    guess = federation.task.best_guess([slot.survey.targets for slot in population.slots])
    for slot, users in federation.panel.items():
        shares = max(slot.hello.workers, math.ceil(len(users) / USERS_A_MESSAGE))
        for share in range(0 if roster.absence(slot) else min(shares, len(users))):
            task = EvaluateRequest(
                model=population.use,
                seed=config.seed,
                users=users[share::shares],
                validation=config.eval.validation,
                metric=federation.metric.name,
                guess=guess,
            )
            found.append(NodeRequest(slot, Request(task, state.weights)))
            found += [NodeRequest(slot, each) for each in _for_own_models(federation, state, task)]
    return found


def pool(
    federation: Federation, replies: Iterable[Reply], measured: dict[str, float]
) -> Evaluation:
    answers, warnings = [], []
    for _, body, _ in replies:
        if isinstance(body, Response):
            assert isinstance(body.content, Scores)
            answers.append(body.content)
        else:
            warnings.append(f"A node did not evaluate: {body.reason}")
    shared = [answer for answer in answers if answer.untrained is None]
    own = [answer for answer in answers if answer.untrained is not None]
    if federation.config.has_personal_models:
        # Both kinds of score cover the same users, whichever reply is missing.
        shared = _covered(shared, own)
        own = _covered(own, shared)
    found = _together(federation, shared)
    found = replace(found, metrics=found.metrics | measured, warnings=warnings + found.warnings)
    if not federation.config.has_personal_models:
        return found
    return _with_own_models(federation, found, own)


def _covered(answers: list[Scores], others: list[Scores]) -> list[Scores]:
    users = {user for other in others for user in other.test}
    return [answer for answer in answers if users.issuperset(answer.test)]


def _for_own_models(
    federation: Federation, state: ServerState, task: EvaluateRequest
) -> Iterator[Request]:
    if not federation.config.has_personal_models:
        return
    lockers = Lockers(federation, Shelves(federation.algorithm.user_states, state))
    how, size = (
        FineTuning.of(federation.config, task.model, federation.population.class_weights),
        max(1, CARRIED_BYTES // max(1, lockers.own_bytes)),
    )
    for start in range(0, len(task.users), size):
        users = task.users[start : start + size]
        own = PersonalEvaluateRequest.model_validate(
            dict(task) | {"users": users, "fine_tuning": how}
        )
        yield Request(own, state.weights, client_state=lockers.own_weights(users))


def _with_own_models(
    federation: Federation, shared: Evaluation, answers: list[Scores]
) -> Evaluation:
    def renamed(scores: dict[str, float]) -> dict[str, float]:
        return {column(k, personal=True): v for k, v in scores.items() if k != "test_samples"}

    own = _together(federation, answers)
    untrained = {user for answer in answers for user in answer.untrained or []}
    users = dict(shared.users)
    for user, scores in own.users.items():
        users[user] = users.get(user, {}) | renamed(scores) | {UNTRAINED: int(user in untrained)}
    counted = {UNTRAINED: len(untrained & own.users.keys())} if own.users else {}
    metrics = shared.metrics | renamed(own.metrics) | counted
    return replace(shared, metrics=metrics, users=users, warnings=shared.warnings + own.warnings)


def _together(federation: Federation, answers: list[Scores]) -> Evaluation:
    warnings = []
    task, metric = federation.task, federation.metric
    test = {user: score for answer in answers for user, score in answer.test.items()}
    if len(test) < sum(map(len, federation.panel.values())):
        warnings.append(
            "Some evaluations miss users. The column test_samples says what each covered."
        )
    held = {user: score for answer in answers for user, score in answer.validation.items()}
    pooled = {
        "test": _pooled(federation, test, [answer.test_tally for answer in answers]),
        "validation": _pooled(federation, held, [answer.validation_tally for answer in answers]),
    }
    metrics = {
        f"{split}_{k}": v for split, found in pooled.items() for k, v in found.values.items()
    }
    for split, found in pooled.items():
        if found.values and metric.name not in found.values:
            warnings.append(
                f"The {split} samples are all of one class, so they have no {metric.title}."
            )
    users = {
        user: {f"test_{name}": value for name, value in task.user_scores(metric, score).items()}
        for user, score in test.items()
        if score.samples
    }
    if users:
        metrics["test_samples"] = sum(score.samples for score in test.values())
    for each in {ACCURACY, metric}:
        if own := list(_column(users, each).values()):
            with np.errstate(all="ignore"):
                spread = [float(np.percentile(own, percent)) for percent in PERCENTILES]
            metrics |= dict(zip(each.percentiles, spread, strict=True))
    if fleet := federation.fleet:
        for name, is_slow in zip(metric.groups, (True, False), strict=True):
            group = (user for user in sorted(users) if fleet.is_slow(user) == is_slow)
            value = metric.pooled((users[u].get(metric.test), test[u].samples) for u in group)
            metrics |= {} if value is None else {name: value}
    _, guess, resolution = pooled["test"]
    return Evaluation(metrics, users, warnings, guess, resolution)


def _pooled(federation: Federation, scores: dict[str, Score], tallies: list[MetricState]) -> Pooled:
    # Sorted, so the sums do not depend on which node answered first.
    ordered = [scores[user] for user in sorted(scores) if scores[user].samples]
    tally = MetricState.of(tallies)
    if not ordered:
        return Pooled({})
    found = federation.task.pool(federation.metric, ordered, tally)
    if total := tally.counters:
        found.values.update(federation.population.model.metric_values(metrics.rounded(total)))
    return found


def _column(users: dict[str, dict[str, float]], metric: Metric) -> dict[str, float]:
    return {user: own[metric.test] for user, own in users.items() if metric.test in own}
