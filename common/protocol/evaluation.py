"""The messages of an evaluation."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from fedpace.common.config import Config
from fedpace.common.protocol.messages import Content, ModelSpec, StoredState
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.tasks import metrics


class EvaluateRequest(Content):
    """The request to score the global model on some users."""

    model: ModelSpec
    seed: int
    users: list[str]
    validation: float
    metric: str = "accuracy"
    guess: float | None = None
    """The baseline's constant prediction, which is scored beside the model's."""


class FineTuning(Content):
    """How a user trains a copy of its model before it is scored."""

    epochs: PositiveInt
    batch_size: PositiveInt | Literal["full"]
    like: TrainRequest
    """The training request, but for the user and its sizes."""

    @classmethod
    def of(cls, config: Config, model: ModelSpec, class_weights: list[float] | None) -> Self | None:
        """Return the config's fine-tuning, if any. It uses round 0, so that a user's batches are
        the same at every evaluation."""
        if not (epochs := config.eval.finetune_epochs):
            return None
        lr = config.eval.finetune_lr or config.train.lr
        like = TrainRequest.of(
            config,
            model,
            round=0,
            user="",
            steps=0,
            batch_size=1,
            lr=lr,
            class_weights=class_weights,
        )
        return cls(epochs=epochs, batch_size=config.train.batch_size, like=like)


class PersonalEvaluateRequest(EvaluateRequest):
    """The request to score users' personal models, whose weights are on the node's disk, or are
    the client state under each id."""

    fine_tuning: FineTuning | None = None
    stored: StoredState | None = None


class GradientRequest(EvaluateRequest):
    """The request for one user's full gradient. The response is one array and no content."""

    class_weights: list[float] | None = None


class StatisticsRequest(Content):
    """The request for the moving statistics after some steps that change no other weight. The
    response has the arrays that are not trainable, and no content."""

    like: TrainRequest


class Errors(Content):
    """Sums of a regression's errors."""

    absolute: float
    squared: float


class Score(Content):
    """One user's sums over its samples."""

    samples: NonNegativeInt
    correct: NonNegativeInt
    loss_sum: float
    value: float | None = None
    """The value of a metric that does not follow from the sums."""
    errors: Errors | None = None
    guess_errors: Errors | None = None


class MetricState(Content):
    """Counts over many users, which add up exactly."""

    cells: dict[int, NonNegativeInt] = {}
    guessed: NonNegativeInt = 0
    counters: list[int | None] = []
    """The counters of the model's compiled metrics."""
    sums: list[int | None] = []
    """For several labels, the counts or the errors of each."""

    @classmethod
    def of(cls, parts: Iterable["MetricState"]) -> Self:
        """Return the sum of several states."""
        cells, guessed, counted, sums = Counter[int](), 0, metrics.Exact(), metrics.Exact()
        for part in parts:
            cells.update(part.cells)
            sums = metrics.add([sums, part.sums])
            guessed, counted = guessed + part.guessed, metrics.add([counted, part.counters])
        # Sorted, since the order in which cells were first met would follow the samples.
        return cls(cells=dict(sorted(cells.items())), guessed=guessed, counters=counted, sums=sums)


class Scores(Content):
    """The response to an `EvaluateRequest`."""

    test: dict[str, Score]
    validation: dict[str, Score]
    test_tally: MetricState = MetricState()
    validation_tally: MetricState = MetricState()
    untrained: list[str] | None = None
    """For personal models, the users who have only the global one so far."""
