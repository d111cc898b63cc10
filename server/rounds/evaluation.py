"""Evaluation on the nodes, and pooling their users' scores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Weights, size_in_bytes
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
from fedpace.server.ledger import Evaluation
from fedpace.server.nodes.dispatcher import Reply
from fedpace.server.nodes.registry import NodeRequest, Query
from fedpace.server.rounds.probes import dissimilarity
from fedpace.server.state import ServerState
from fedpace.server.storage.tables import UNTRAINED

# The bytes of personal weights in one message.
PERSONAL_BYTES = 2**24
USERS_PER_MESSAGE = 10_000


def evaluate(federation: Federation, state: ServerState) -> Query[Evaluation]:
    """Score the model on the nodes, and take the measures that the config asks for."""
    replies = yield requests(federation, state)
    return pool(federation, replies, (yield from measures(federation, state.weights)))


def measures(federation: Federation, weights: Weights) -> Query[dict[str, float]]:
    """Take the measures that need requests of their own."""
    if not federation.config.measure.dissimilarity:
        return {}
    value = yield from dissimilarity(federation, weights)
    return {} if value is None else {"dissimilarity": value}


def requests(federation: Federation, state: ServerState) -> list[NodeRequest]:
    """Return a request for each worker of each node that is there, and more for many users or for
    personal models."""
    config, population, found = federation.config, federation.population, []
    guess = federation.task.baseline_prediction(
        [shard.setup.targets for shard in population.shards]
    )
    for shard, users in federation.eval_users.items():
        shares = max(shard.info.workers, math.ceil(len(users) / USERS_PER_MESSAGE))
        for share in range(0 if federation.nodes.absence(shard) else min(shares, len(users))):
            task = EvaluateRequest(
                model=population.spec,
                seed=config.seed,
                users=users[share::shares],
                validation=config.eval.validation,
                metric=federation.metric.name,
                guess=guess,
            )
            both = Request(task, state.weights), *_personal_requests(federation, state, task)
            found += [NodeRequest(shard, request, config.nodes.timeout) for request in both]
    return found


def pool(
    federation: Federation, replies: Iterable[Reply], measured: dict[str, float]
) -> Evaluation:
    """Return the evaluation that those replies add up to, with the `measured` values."""
    responses, warnings = [], []
    for _, body, _ in replies:
        if isinstance(body, Response):
            assert isinstance(body.content, Scores)
            responses.append(body.content)
        else:
            warnings.append(f"A node did not evaluate: {body.reason}")
    shared = [response for response in responses if response.untrained is None]
    personal = [response for response in responses if response.untrained is not None]
    if federation.config.has_personal_models:
        # Both kinds of score cover the same users, whichever reply is missing.
        shared = _covered(shared, personal)
        personal = _covered(personal, shared)
    found = _combined(federation, shared)
    found = replace(found, metrics=found.metrics | measured, warnings=warnings + found.warnings)
    if not federation.config.has_personal_models:
        return found
    return _with_personal(federation, found, personal)


def _covered(responses: list[Scores], others: list[Scores]) -> list[Scores]:
    users = {user for other in others for user in other.test}
    return [response for response in responses if users.issuperset(response.test)]


def _personal_requests(
    federation: Federation, state: ServerState, task: EvaluateRequest
) -> Iterator[Request]:
    if not federation.config.has_personal_models:
        return
    store, config = federation.client_states(state), federation.config
    tuning = FineTuning.of(config, task.model, federation.population.class_weights)
    each = size_in_bytes(federation.client_state_layouts.get(PERSONAL_WEIGHTS, []))
    for start in range(0, len(task.users), count := max(1, PERSONAL_BYTES // max(1, each))):
        users = task.users[start : start + count]
        fields = dict(task) | {"users": users, "fine_tuning": tuning}
        content = PersonalEvaluateRequest.model_validate(fields)
        yield Request(content, state.weights, client_state=store.by_user(PERSONAL_WEIGHTS, users))


def _with_personal(
    federation: Federation, shared: Evaluation, responses: list[Scores]
) -> Evaluation:
    def renamed(scores: dict[str, float]) -> dict[str, float]:
        return {column(k, personal=True): v for k, v in scores.items() if k != "test_samples"}

    personal = _combined(federation, responses)
    untrained = {user for response in responses for user in response.untrained or []}
    users = dict(shared.users)
    for user, scores in personal.users.items():
        users[user] = users.get(user, {}) | renamed(scores) | {UNTRAINED: int(user in untrained)}
    counted = {UNTRAINED: len(untrained & personal.users.keys())} if personal.users else {}
    metrics = shared.metrics | renamed(personal.metrics) | counted
    return replace(
        shared, metrics=metrics, users=users, warnings=shared.warnings + personal.warnings
    )


def _combined(federation: Federation, responses: list[Scores]) -> Evaluation:
    warnings = []
    task, metric = federation.task, federation.metric
    test = {user: score for response in responses for user, score in response.test.items()}
    if len(test) < sum(map(len, federation.eval_users.values())):
        warnings.append(
            "Some evaluations miss users. The column test_samples says what each covered."
        )
    held = {user: score for response in responses for user, score in response.validation.items()}
    pooled = {
        "test": _pooled(federation, test, [response.test_tally for response in responses]),
        "validation": _pooled(
            federation, held, [response.validation_tally for response in responses]
        ),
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
        if values := list(_column(users, each).values()):
            with np.errstate(all="ignore"):
                spread = [float(np.percentile(values, percent)) for percent in PERCENTILES]
            metrics |= dict(zip(each.percentiles, spread, strict=True))
    if fleet := federation.fleet:
        for name, is_slow in zip(metric.groups, (True, False), strict=True):
            group = (user for user in sorted(users) if fleet.is_slow(user) == is_slow)
            value = metric.pooled((users[u].get(metric.test), test[u].samples) for u in group)
            metrics |= {} if value is None else {name: value}
    _, guess, resolution = pooled["test"]
    return Evaluation(metrics, users, warnings, guess, resolution)


def _pooled(federation: Federation, scores: dict[str, Score], states: list[MetricState]) -> Pooled:
    # Sorted, so the sums do not depend on which node answered first.
    ordered = [scores[user] for user in sorted(scores) if scores[user].samples]
    state = MetricState.of(states)
    if not ordered:
        return Pooled({})
    found = federation.task.pool(federation.metric, ordered, state)
    if total := state.counters:
        found.values.update(federation.population.model.metric_values(metrics.rounded(total)))
    return found


def _column(users: dict[str, dict[str, float]], metric: Metric) -> dict[str, float]:
    return {user: row[metric.test] for user, row in users.items() if metric.test in row}
