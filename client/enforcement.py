"""Checking each request against a site's rules, before the node works on it.

The server's terms only let a site decline early. Nothing here trusts them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedpace.client.budget import RunBudgets
from fedpace.client.data import testing_samples, validation_samples
from fedpace.client.rules import Rules
from fedpace.client.sample_cache import stored_samples
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.user_lists import from_bits
from fedpace.common.data.validation import held_out_sizes
from fedpace.common.protocol.evaluation import (
    EvaluateRequest,
    GradientRequest,
    PersonalEvaluateRequest,
    StatisticsRequest,
)
from fedpace.common.protocol.handshake import InfoRequest, SetupRequest, Terms
from fedpace.common.protocol.messages import Content
from fedpace.common.protocol.results import OwnModelRequest
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.protocol.statistics import MomentsRequest, SummaryRequest
from fedpace.common.protocol.sums import SumRequest
from fedpace.common.protocol.training import LossRequest, TrainRequest, examples_seen
from fedpace.common.tasks.metrics import AUCS

Breach = tuple[str, str]
"""A rule's name, and how it would be broken."""

_MASKS = "privacy.secure_aggregation=true"
_SECURE = f"Set {_MASKS}."
_DP_SGD = "Set privacy.unit=sample, privacy.clip and privacy.epsilon, and keep the noise secret."
_BY_LABEL = f"the score of one label may be of fewer rows. To hide it in a sum, {_MASKS}."
_AUC = f"an AUC is pooled from counts of single rows. Set another eval.metric, or {_MASKS}."


@dataclass(frozen=True)
class Enforcement:
    """A site's rules, applied to one dataset."""

    rules: Rules
    dataset: Dataset
    budgets: RunBudgets

    def check(self, task: Content) -> None:
        """Raise PolicyError if the answer to a request would break a rule."""
        for rule, cause in self._breaches(task):
            raise self.rules.broken(rule, cause)

    def _breaches(self, task: Content) -> Iterator[Breach]:
        rules, is_masked = self.rules, isinstance(task, SumRequest)
        if isinstance(task, InfoRequest):
            yield from self._in_terms(task.terms)
        if isinstance(task, OwnModelRequest) and task.wanted and not rules.share_own_model:
            yield "share_own_model", "its own model may not leave."
        if rules.require_secure_aggregation and _travels_unmasked(task):
            yield "require_secure_aggregation", f"an answer would travel without masks. {_SECURE}"
        inner = task.inner if isinstance(task, SumRequest) else task
        if rules.needs_dp_sgd and _lacks_noise(inner):
            yield self._dp_rule, f"training samples would be read without noise. {_DP_SGD}"
        if rules.min_rows > 1:
            is_hidden = is_masked and not _travels_unmasked(task)
            yield from (("min_rows", cause) for cause in self._too_few(inner, is_hidden))
        if rules.epsilon and isinstance(task, TrainRequest) and (terms := task.dp_sgd):
            run = task.stored.run if task.stored else None
            yield from self._over_budget(run, terms.epsilon, terms.delta, charges=True)

    @property
    def _dp_rule(self) -> str:
        return "require_dp_sgd" if self.rules.require_dp_sgd else "epsilon"

    def _in_terms(self, terms: Terms) -> Iterator[Breach]:
        rules = self.rules
        if rules.needs_dp_sgd and not terms.trains:
            yield self._dp_rule, "statistics have no noise, so it gives none."
        if rules.needs_dp_sgd and not (terms.privacy == "dp-sgd" and terms.is_secret):
            yield self._dp_rule, f"the run does not use DP-SGD with secret noise. {_DP_SGD}"
        if rules.require_secure_aggregation and not terms.secure_aggregation:
            yield "require_secure_aggregation", f"the server would see its own answers. {_SECURE}"
        if rules.epsilon:
            yield from self._over_budget(terms.run, terms.epsilon, terms.delta, charges=False)
        if (terms.rows_per_trip or rules.min_rows) < rules.min_rows and terms.privacy != "dp-sgd":
            yield "min_rows", "a trip would train on fewer rows. Raise train.steps."
        if rules.min_rows > 1 and terms.metric in AUCS and not terms.secure_aggregation:
            yield "min_rows", _AUC
        if rules.min_rows > 1 and self.dataset.schema.label_shape and not terms.secure_aggregation:
            yield "min_rows", _BY_LABEL

    def _over_budget(
        self, run: str | None, epsilon: float | None, delta: float | None, charges: bool
    ) -> Iterator[Breach]:
        limit = self.rules.epsilon
        assert limit
        if not (run and epsilon):
            yield "epsilon", "the run does not say what it will spend. Set privacy.epsilon."
        elif (delta or 0) > self.rules.delta:
            yield "delta", f"the run's delta is {delta:g}. Lower privacy.delta."
        elif (left := self.budgets.shortfall(run, epsilon, limit, charges)) is not None:
            yield "epsilon", f"the run needs {epsilon:g}, and earlier runs have left {left:g}."

    def _too_few(self, task: Content, is_masked: bool) -> Iterator[str]:
        """Yield which figure would have too few rows behind it. The count itself is not told."""
        dataset, least = self.dataset, self.rules.min_rows

        def is_small(*counts: int) -> bool:
            return any(0 < count < least for count in counts)

        match task:
            case SetupRequest():
                yield from self._small_users(task)
            case TrainRequest() | StatisticsRequest():
                trip = task if isinstance(task, TrainRequest) else task.like
                rows = trip.pool.samples if trip.pool else self._training_rows(trip, trip.user)
                seen = examples_seen(trip.steps, rows, trip.batch_size) if rows else 0
                if is_small(rows, 0 if trip.dp_sgd else seen):
                    yield "the trip would train on fewer rows."
            case LossRequest() if is_small(task.samples, self._training_rows(task, task.user)):
                yield "a loss would be of fewer rows. Set selection.loss=full."
            case GradientRequest():
                if is_small(*(self._training_rows(task, user) for user in task.users)):
                    yield "a gradient would be of fewer rows."
            case EvaluateRequest():
                labels = [testing_samples(dataset, user).y for user in task.users]
                labels += [validation_samples(dataset, task, user).y for user in task.users]
                if is_small(*map(len, labels)):
                    yield "a score would be of fewer rows."
                if task.metric in AUCS and not is_masked:
                    yield _AUC
                by_class = task.metric == "balanced_accuracy" and not is_masked
                if by_class and any(is_small(*np.bincount(y)) for y in labels):
                    yield f"a class has fewer rows to score. Set another eval.metric, or {_MASKS}."
                if self.dataset.schema.label_shape and not is_masked:
                    yield _BY_LABEL

    def _small_users(self, setup: SetupRequest) -> Iterator[str]:
        dataset, least = self.dataset, self.rules.min_rows
        indices = np.flatnonzero(from_bits(setup.users, len(dataset.users)))
        sizes, _, labels = dataset.statistics(indices)
        held = held_out_sizes(dataset, indices, sizes[:, 0], setup.validation, setup.seed)
        remedies = {
            "training": (sizes[:, 0] - held, "Prepare its data with fewer --users."),
            "test": (sizes[:, 1], "Prepare its data with fewer --users, or a lower --tf."),
            "validation": (held, "Raise eval.validation."),
        }
        for split, (counts, remedy) in remedies.items():
            if ((counts > 0) & (counts < least)).any():
                yield f"a user there has fewer {split} rows. {remedy}"
        if setup.class_groups:
            yield "a fleet's `classes` need each user's count of labels. Remove them."
        counts_classes = setup.balances_classes and setup.labels is True
        if counts_classes and np.unique(labels, return_counts=True)[1].min(initial=least) < least:
            yield "balanced class weights need the count of a rarer class. Give the weights."

    def _training_rows(self, task: TrainRequest | LossRequest | GradientRequest, user: str) -> int:
        stored = len(stored_samples(self.dataset, user, "train").y)
        return stored - len(validation_samples(self.dataset, task, user).y)


def _travels_unmasked(task: Content) -> bool:
    match task:
        case SumRequest() | MomentsRequest() | SummaryRequest():
            return not (task.masks and task.masks.others)
        case SetupRequest(labels=labels):
            is_plain = not labels.others if isinstance(labels, SumMasks) else labels
            return is_plain or bool(task.class_groups)
        case TrainRequest():
            is_masked = task.fixed_point and task.masks and task.masks.neighbours
            return not is_masked or task.loss_rms or task.inexactness
    return isinstance(task, EvaluateRequest | LossRequest | StatisticsRequest)


def _lacks_noise(task: Content) -> bool:
    """Return whether the answer would depend on training samples other than through DP-SGD."""
    match task:
        case SetupRequest():
            return bool(task.labels or task.class_groups or not task.step_spec.private)
        case TrainRequest(dp_sgd=terms):
            has_noise = terms and terms.is_secret and terms.noise_multiplier
            is_ditto = task.model.personal and task.model.personal.pull is not None
            reads_more = task.pool or task.loss_rms or task.inexactness or task.model.objective
            return not has_noise or bool(reads_more or is_ditto)
        case PersonalEvaluateRequest() if task.fine_tuning:
            return True
        case EvaluateRequest() if task.validation:
            return True
    readers = GradientRequest | LossRequest | StatisticsRequest | MomentsRequest | SummaryRequest
    return isinstance(task, readers)
