"""The messages of an evaluation."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from fedpace.common.config import Config
from fedpace.common.protocol.messages import Content, ModelSpec
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.tasks import metrics


class EvaluateRequest(Content):
    model: ModelSpec
    seed: int
    users: list[str]
    validation: float
    metric: str = "accuracy"
    guess: float | None = None
    """A constant prediction, to be scored beside the model's."""


class FineTuning(Content):
    epochs: PositiveInt
    batch_size: PositiveInt | Literal["full"]
    like: TrainRequest
    """All but the user and its sizes."""

    @classmethod
    def of(cls, config: Config, model: ModelSpec, class_weights: list[float] | None) -> Self | None:
        """As of round 0, so that a user's batches are the same at every evaluation."""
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
    """Each user is scored with its own model, whose weights are the belongings under its id."""

    fine_tuning: FineTuning | None = None


class GradientRequest(EvaluateRequest):
    """For one user. The answer is one array and no content."""

    class_weights: list[float] | None = None


class Errors(Content):
    absolute: float
    squared: float


class Score(Content):
    """One user's."""

    samples: NonNegativeInt
    correct: NonNegativeInt
    loss_sum: float
    value: float | None = None
    """Of a metric that does not follow from the sums."""
    errors: Errors | None = None
    guess_errors: Errors | None = None


class MetricState(Content):
    """Counts over all the users of a task, which add up exactly."""

    cells: dict[int, NonNegativeInt] = {}
    guessed: NonNegativeInt = 0
    counters: list[int | None] = []
    """Of the model's compiled metrics."""

    @classmethod
    def of(cls, parts: Iterable["MetricState"]) -> Self:
        cells, guessed, counted = Counter[int](), 0, metrics.Exact()
        for part in parts:
            cells.update(part.cells)
            guessed, counted = guessed + part.guessed, metrics.add([counted, part.counters])
        # Sorted, since the order in which cells were first met would follow the samples.
        return cls(cells=dict(sorted(cells.items())), guessed=guessed, counters=counted)


class Scores(Content):
    test: dict[str, Score]
    validation: dict[str, Score]
    test_tally: MetricState = MetricState()
    validation_tally: MetricState = MetricState()
    untrained: list[str] | None = None
    """For a `PersonalEvaluateRequest`: the users whose model is just the global one."""
