"""The interface of a learning task."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.metrics import Metric

Array = NDArray[Any]


class Pooled(NamedTuple):
    """A split's scores, pooled over users."""

    values: dict[str, float]
    """The scores by column name, without the prefix of the split."""
    guess: float | None = None
    """The score of the constant baseline, by the run's metric."""
    resolution: float = 0
    """The smallest difference in that metric which these samples can show."""


class Task(Protocol):
    """How a kind of label is summarised, scored and predicted. It uses NumPy and never Keras."""

    metrics: tuple[str, ...]
    """The names of the metrics that apply, the default first."""
    baseline_loss: float | None
    """The loss of an uninformed model, if that is known without the data."""
    sums: int = 0
    """How many sums a `MetricState` has."""

    def score_names(self, metric: str) -> list[str]:
        """Return the scores that `pool` gives beyond those of a task with one label."""
        return []

    def summarise(self, labels: Array) -> LabelStats:
        """Summarise the training labels of a node's users."""

    def baseline_prediction(self, summaries: list[LabelStats]) -> float | None:
        """Return the constant baseline's prediction: the most common class, or the mean."""

    def needs_outputs(self, metric: str) -> bool:
        """Return whether the metric needs the model's outputs, beyond the engine's sums."""

    def cells(self, metric: str) -> int:
        """Return how many cells a `MetricState` can have under that metric."""

    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, baseline: float | None
    ) -> tuple[Score, MetricState]:
        """Complete one user's score on its node, which sends only the sum of users' states."""

    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        """Return each sample's default loss in float64, given the result of `Engine.outputs`.

        The targets are as the model takes them. Training uses `Head.losses` instead, which runs
        Keras's fused float32 ops on the raw outputs. The two agree up to rounding, but recorded
        runs depend on the bits of each.
        """

    def pool(self, metric: Metric, scores: list[Score], state: MetricState) -> Pooled:
        """Pool users' scores on the server. They all have samples, and come in a fixed order."""

    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]:
        """Return one user's scores by metric name."""

    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        """Convert outputs to the columns of a table of predictions, `prediction` first."""

    def shown_labels(self, y: Array) -> dict[str, list[Any]]:
        """Convert stored labels to the columns that stand beside those predictions."""

    def flipped(self, y: Array) -> Array:
        """Return the targets with which a faulty user trains."""
