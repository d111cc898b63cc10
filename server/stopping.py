"""Ending a run early, by its validation accuracy."""

from typing import Literal, NamedTuple

from common.config.small_tables import Stop

Reason = Literal["target", "converged"]


class Watch(NamedTuple):
    best: float | None = None
    stale: int = 0
    """Evaluations since one beat the best by more than the tolerance."""
    stopped: Reason | None = None

    def after(self, accuracy: float | None, stop: Stop) -> "Watch":
        if accuracy is None or not stop.early:
            return self
        improved = self.best is None or accuracy > self.best + stop.tolerance
        best, stale = (accuracy, 0) if improved else (self.best, self.stale + 1)
        if stop.target and accuracy >= stop.target:
            return Watch(best, stale, "target")
        return Watch(best, stale, "converged" if stale == stop.patience else None)
