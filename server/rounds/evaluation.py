"""Evaluation on the nodes, and pooling their users' scores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import size_in_bytes
from fedpace.common.protocol import sums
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
from fedpace.server.rounds.statistics import model_at, statistics_users
from fedpace.server.rounds.sums import secure_sum
from fedpace.server.state import ServerState
from fedpace.server.storage.tables import UNTRAINED

# The bytes of personal weights in one message.
PERSONAL_BYTES = 2**24
USERS_PER_MESSAGE = 10_000


def evaluate(federation: Federation, state: ServerState) -> Query[Evaluation]:
    """Score the model on the nodes, and take the measures that the config asks for."""
    shards = federation.population.shards
    absent = [shard.name for shard in shards if federation.nodes.absence(shard)]
    return replace((yield from _evaluate(federation, state)), absent=absent)


def _evaluate(federation: Federation, state: ServerState) -> Query[Evaluation]:
    if federation.submodels:
        return (yield from _by_width(federation, state, federation.submodels.scored(state)))
    requests = _requests(federation, state)
    if federation.config.privacy.secure_aggregation:
        return (yield from _summed(federation, requests))
    found = _by_user(federation, (yield requests))
    if not federation.config.measure.dissimilarity:
        return found
    value = yield from dissimilarity(federation, state.weights)
    return (
        found if value is None else replace(found, metrics=found.metrics | {"dissimilarity": value})
    )


def scores_of(federation: Federation, state: ServerState, width: float) -> Query[Evaluation]:
    """Return the scores of a model of that width, and no other measure."""
    return _by_user(federation, (yield _requests(federation, state, width)))


def _by_width(federation: Federation, state: ServerState, widths: list[float]) -> Query[Evaluation]:
    """Return the scores of the first width, with the main score of every width."""
    users, metric, found = statistics_users(federation, state), federation.metric, []
    for width in widths:
        weights = yield from model_at(federation, state, width, users)
        found.append((yield from scores_of(federation, replace(state, weights=weights), width)))
    scores = {
        metric.at_width(width): each.metrics[metric.test]
        for width, each in zip(widths, found, strict=True)
        if metric.test in each.metrics
    }
    warnings = [warning for each in found for warning in each.warnings]
    return replace(found[0], metrics=found[0].metrics | scores, warnings=warnings)


def _requests(federation: Federation, state: ServerState, width: float = 1) -> list[NodeRequest]:
    """Return a request for each worker of each node that is there, and more for many users or for
    personal models."""
    config, population, found = federation.config, federation.population, []
    unscored = federation.unscored_in and federation.unscored_in(state.round)
    for shard, users in federation.eval_users.items():
        users = [user for user in users if user not in unscored] if unscored else users
        shares = max(shard.info.workers, math.ceil(len(users) / USERS_PER_MESSAGE))
        for share in range(0 if federation.nodes.absence(shard) else min(shares, len(users))):
            task = EvaluateRequest(
                model=population.spec.at(width),
                seed=config.seed,
                users=users[share::shares],
                validation=config.eval.validation,
                metric=federation.metric.name,
                guess=federation.baseline,
            )
            both = Request(task, state.weights), *_personal_requests(federation, state, task)
            found += [NodeRequest(shard, request, config.nodes.timeout) for request in both]
    return found


def _summed(federation: Federation, requests: list[NodeRequest]) -> Query[Evaluation]:
    """Return the pooled scores alone, from the sum of the nodes' masked totals."""
    splits = 1 + bool(federation.config.eval.validation)
    counts = 2 + splits * federation.task.cells(federation.metric.name)
    # The sum of one node's part is that part.
    fewest = min(2, sum(map(bool, federation.eval_users.values())))
    found, users = Evaluation({}, {}), 0
    for kind in (EvaluateRequest, PersonalEvaluateRequest)[
        : 1 + federation.config.has_personal_models
    ]:
        asked = [each for each in requests if type(each.request.content) is kind]
        total, reasons = yield from secure_sum(federation, asked, counts, fewest)
        found.warnings.extend(f"A node did not evaluate: {reason}" for reason in reasons)
        summed = total and sums.to_scores(total, splits, federation.task.sums)
        if not summed or summed.users != (users := users or summed.users):
            found.warnings.append("Some evaluations are missing, as too few nodes gave their part.")
            break
        scores = _pooled(federation, [([score], [state]) for score, state in summed.splits], users)
        if kind is EvaluateRequest:
            found = replace(scores, warnings=found.warnings + scores.warnings)
        else:
            found.metrics.update(_as_personal(scores.metrics) | {UNTRAINED: summed.untrained})
    return found


def _by_user(federation: Federation, replies: Iterable[Reply]) -> Evaluation:
    """Return the evaluation that each user's own scores add up to."""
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
    found = replace(found, warnings=warnings + found.warnings)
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
    is_sent = bool(store.by_user(PERSONAL_WEIGHTS, task.users))
    count = max(1, PERSONAL_BYTES // each) if is_sent else len(task.users)
    for start in range(0, len(task.users), count):
        users = task.users[start : start + count]
        stored = store.on_node(users) if federation.population.keeps_state and each else None
        fields = dict(task) | {"users": users, "fine_tuning": tuning, "stored": stored}
        content = PersonalEvaluateRequest.model_validate(fields)
        yield Request(content, state.weights, client_state=store.by_user(PERSONAL_WEIGHTS, users))


def _as_personal(scores: dict[str, float]) -> dict[str, float]:
    return {column(k, personal=True): v for k, v in scores.items() if k != "test_samples"}


def _with_personal(
    federation: Federation, shared: Evaluation, responses: list[Scores]
) -> Evaluation:
    personal = _combined(federation, responses)
    untrained = {user for response in responses for user in response.untrained or []}
    users = dict(shared.users)
    for user, scores in personal.users.items():
        users[user] = (
            users.get(user, {}) | _as_personal(scores) | {UNTRAINED: int(user in untrained)}
        )
    counted = {UNTRAINED: len(untrained & personal.users.keys())} if personal.users else {}
    metrics = shared.metrics | _as_personal(personal.metrics) | counted
    return replace(
        shared, metrics=metrics, users=users, warnings=shared.warnings + personal.warnings
    )


def _combined(federation: Federation, responses: list[Scores]) -> Evaluation:
    task, metric = federation.task, federation.metric
    test = {user: score for response in responses for user, score in response.test.items()}
    held = {user: score for response in responses for user, score in response.validation.items()}
    # Sorted, so the sums do not depend on which node answered first.
    splits = [
        ([test[user] for user in sorted(test)], [each.test_tally for each in responses]),
        ([held[user] for user in sorted(held)], [each.validation_tally for each in responses]),
    ]
    found = _pooled(federation, splits, len(test))
    metrics = dict(found.metrics)
    users = {
        user: {f"test_{name}": value for name, value in task.user_scores(metric, score).items()}
        for user, score in test.items()
        if score.samples
    }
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
    return replace(found, metrics=metrics, users=users)


def _pooled(
    federation: Federation, splits: list[tuple[list[Score], list[MetricState]]], users: int
) -> Evaluation:
    """Return the pooled scores of the test and any validation samples of so many users."""
    metric, warnings = federation.metric, []
    if users < sum(map(len, federation.eval_users.values())):
        warnings.append(
            "Some evaluations miss users. The column test_samples says what each covered."
        )
    pooled = {
        name: _pooled_split(federation, *split)
        for name, split in zip(("test", "validation"), splits, strict=False)
    }
    metrics = {f"{name}_{k}": v for name, found in pooled.items() for k, v in found.values.items()}
    for name, found in pooled.items():
        if found.values and metric.name not in found.values:
            warnings.append(
                f"The {name} samples are all of one class, so they have no {metric.title}."
            )
    if samples := sum(score.samples for score in splits[0][0]):
        metrics["test_samples"] = samples
    _, guess, resolution = pooled["test"]
    is_unknown = federation.baseline is None and metric is ACCURACY
    return Evaluation(metrics, {}, warnings, None if is_unknown else guess, resolution)


def _pooled_split(federation: Federation, scores: list[Score], states: list[MetricState]) -> Pooled:
    ordered = [score for score in scores if score.samples]
    state = MetricState.of(states)
    if not ordered:
        return Pooled({})
    found = federation.task.pool(federation.metric, ordered, state)
    if total := state.counters:
        found.values.update(federation.population.model.metric_values(metrics.rounded(total)))
    return found


def _column(users: dict[str, dict[str, float]], metric: Metric) -> dict[str, float]:
    return {user: row[metric.test] for user, row in users.items() if metric.test in row}
