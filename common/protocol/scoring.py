"""The messages of an evaluation."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from common.config import Config
from common.protocol.content import Content
from common.protocol.models import (
    ModelUse,
)
from common.protocol.training import TrainTask
from common.tasks import counters


class EvaluateTask(Content):
    model: ModelUse
    seed: int
    users: list[str]
    validation: float
    metric: str = "accuracy"
    guess: float | None = None
    """A constant prediction, to be scored beside the model's."""


class FineTuning(Content):
    epochs: PositiveInt
    batch_size: PositiveInt | Literal["full"]
    like: TrainTask
    """All but the user and its sizes."""

    @classmethod
    def of(cls, config: Config, model: ModelUse, class_weights: list[float] | None) -> Self | None:
        """As of round 0, so that a user's batches are the same at every evaluation."""
        if not (epochs := config.eval.finetune_epochs):
            return None
        lr = config.eval.finetune_lr or config.train.lr
        like = TrainTask.of(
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


class PersonalTask(EvaluateTask):
    """Each user is scored with its own model, whose weights are the belongings under its id."""

    fine_tuning: FineTuning | None = None


class GradientTask(EvaluateTask):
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


class Tally(Content):
    """Counts over all the users of a task, which add up exactly."""

    cells: dict[int, NonNegativeInt] = {}
    guessed: NonNegativeInt = 0
    counters: list[int | None] = []
    """Of the model's compiled metrics."""

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> Self:
        cells, guessed, counted = Counter[int](), 0, counters.Exact()
        for part in parts:
            cells.update(part.cells)
            guessed, counted = guessed + part.guessed, counters.add([counted, part.counters])
        # Sorted, since the order in which cells were first met would follow the samples.
        return cls(cells=dict(sorted(cells.items())), guessed=guessed, counters=counted)


class Scores(Content):
    test: dict[str, Score]
    validation: dict[str, Score]
    test_tally: Tally = Tally()
    validation_tally: Tally = Tally()
    untrained: list[str] | None = None
    """Only in the answer to a `PersonalTask`: those whose model is just the global one."""
