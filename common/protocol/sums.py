"""Scores, losses and label counts as the sums that secure aggregation lets a server see."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.protocol.evaluation import (
    Errors,
    EvaluateRequest,
    MetricState,
    PersonalEvaluateRequest,
    Score,
    Scores,
)
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.protocol.messages import Content
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.protocol.training import LossRequest
from fedpace.common.secure.totals import Totals, exact, real
from fedpace.common.tasks import metrics

_SCORE_NUMBERS = 9


class SumRequest(Content):
    """A request whose answer is to come as one masked part of a sum, in one array."""

    masks: SumMasks
    scores: EvaluateRequest | None = None
    personal: PersonalEvaluateRequest | None = None
    loss: LossRequest | None = None

    @property
    def inner(self) -> Content:
        """The request that is to be answered."""
        return self.scores or self.personal or self.loss or Content()


class SummedScores(NamedTuple):
    """The scores of many users, as if they were one."""

    users: int
    untrained: int
    splits: list[tuple[Score, MetricState]]
    """Those of the test samples, and of any validation samples."""


def of_scores(scores: Scores, cells: int, sums: int = 0) -> Totals:
    """Return a node's scores as totals. A `MetricState` has so many cells and sums."""
    untrained = sum(scores.test[user].samples > 0 for user in scores.untrained or [])
    splits = [(scores.test, scores.test_tally), (scores.validation, scores.validation_tally)]
    counts, numbers = [np.array([len(scores.test), untrained], np.uint32)], metrics.Exact()
    for by_user, state in splits[: 1 + bool(scores.validation)]:
        counts.append(_dense(state.cells, cells))
        numbers += [
            *metrics.add(map(_numbers, by_user.values())),
            exact(state.guessed),
            *(state.sums or [0] * sums),
            *state.counters,
        ]
    return Totals(np.concatenate(counts), numbers)


def to_scores(totals: Totals, splits: int, sums: int = 0) -> SummedScores:
    """Undo `of_scores` for a sum over nodes."""
    (users, untrained), width, found = totals.counts[:2].tolist(), len(totals.numbers) // splits, []
    for index, cells in enumerate(totals.counts[2:].reshape(splits, -1)):
        numbers = totals.numbers[index * width : (index + 1) * width]
        samples, correct, loss, *errors, baselines, guessed = map(real, numbers[:_SCORE_NUMBERS])
        score = Score(
            samples=round(samples),
            correct=round(correct),
            loss_sum=loss,
            errors=Errors(absolute=errors[0], squared=errors[1]),
            guess_errors=Errors(absolute=errors[2], squared=errors[3]) if baselines else None,
        )
        state = MetricState(
            cells=_sparse(cells),
            guessed=round(guessed),
            sums=numbers[_SCORE_NUMBERS:][:sums],
            counters=numbers[_SCORE_NUMBERS + sums :],
        )
        found.append((score, state))
    return SummedScores(users, untrained, found)


def of_labels(stats: LabelStats, classes: int) -> Totals:
    """Return a node's label statistics as totals."""
    weights = (stats.weights.get(label, 0) for label in range(classes))
    return Totals(
        _dense(stats.counts, classes), list(map(exact, [stats.samples, stats.total, *weights]))
    )


def to_labels(totals: Totals) -> LabelStats:
    """Undo `of_labels` for a sum over nodes."""
    samples, total, *weights = map(real, totals.numbers)
    by_class = dict(enumerate(weights)) if any(weights) else {}
    return LabelStats(
        samples=round(samples), counts=_sparse(totals.counts), total=total, weights=by_class
    )


def _numbers(score: Score) -> metrics.Exact:
    errors: Iterable[float] = (
        value
        for each in (score.errors, score.guess_errors)
        for value in ((each.absolute, each.squared) if each else (0, 0))
    )
    return list(
        map(
            exact, [score.samples, score.correct, score.loss_sum, *errors, bool(score.guess_errors)]
        )
    )


def _dense(cells: dict[int, int], size: int) -> NDArray[np.uint32]:
    counts = np.zeros(size, np.uint32)
    counts[list(cells)] = list(cells.values())
    return counts


def _sparse(counts: NDArray[np.uint32]) -> dict[int, int]:
    return {int(cell): int(counts[cell]) for cell in np.flatnonzero(counts)}
