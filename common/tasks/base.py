"""What the server and its nodes need of a task."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.handshake import LabelStats
from fedpace.common.tasks.metrics import Metric

Array = NDArray[Any]


class Pooled(NamedTuple):
    values: dict[str, float]
    """By the columns' names, less the split's."""
    guess: float | None = None
    """What always guessing scores by the run's metric."""
    resolution: float = 0
    """The least step of that metric which the samples can show."""


class Task(Protocol):
    metrics: tuple[str, ...]
    """Those that apply, the default first."""
    guessing_loss: float | None

    def summarise(self, labels: Array) -> LabelStats:
        """On a node, its users' training labels."""

    def best_guess(self, summaries: list[LabelStats]) -> float | None:
        """The commonest class, or the mean."""

    def needs_outputs(self, metric: str) -> bool:
        """Whether an engine's own count of hits and loss is too little."""

    def assess(
        self, metric: str, score: Score, outputs: Array | None, y: Array, guess: float | None
    ) -> tuple[Score, MetricState]:
        """On a node, for one user. The tally leaves the node only summed with its others."""

    def sample_losses(self, outputs: Array, targets: Array) -> Array:
        """By the task's default loss. The targets are as the model takes them."""

    def pool(self, metric: Metric, scores: list[Score], tally: MetricState) -> Pooled:
        """On the server. The scores have samples, and come in a fixed order."""

    def user_scores(self, metric: Metric, score: Score) -> dict[str, float]: ...

    def predictions(self, outputs: Array) -> dict[str, list[Any]]:
        """By column, `prediction` first."""
