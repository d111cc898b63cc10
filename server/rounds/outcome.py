"""What a round came to, beside the new state."""

from dataclasses import dataclass

from fedpace.server.rounds.evaluation import Evaluation
from fedpace.server.rounds.ledger import Training
from fedpace.server.storage.tables import RoundRow


@dataclass(frozen=True)
class RoundResult:
    training: Training
    seconds: float
    evaluation: Evaluation | None = None
    eval_seconds: float | None = None

    @property
    def warnings(self) -> list[str]:
        return self.training.warnings + (self.evaluation.warnings if self.evaluation else [])

    def row(self, number: int, model_sha256: str) -> RoundRow:
        cells = {
            "round": number,
            "seconds": round(self.seconds, 6),
            "eval_seconds": None if self.eval_seconds is None else round(self.eval_seconds, 6),
            "model_sha256": model_sha256,
        }
        scores = self.evaluation.metrics if self.evaluation else {}
        return RoundRow.model_validate(cells | self.training.metrics | scores)
