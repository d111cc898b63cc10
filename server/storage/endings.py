"""Taking back what a round had only for being a run's last, once `rounds` has been raised."""

from dataclasses import replace

from fedpace.common.tasks.metrics import column
from fedpace.server.state import EarlyStoppingState, ServerState
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import RoundRow

_OF_EVALUATION = (
    "test_",
    "validation_",
    "personal_",
    "eval_seconds",
    "dissimilarity",
    "inexactness",
)


def as_if_unended(
    record: RunRecord, state: ServerState, rounds: list[RoundRow]
) -> tuple[ServerState, list[RoundRow]]:
    """A last round is always evaluated, and early stopping has counted that evaluation."""
    if state.watch.stopped == "time":
        return state, rounds
    config, metric, watch = record.config, record.score, EarlyStoppingState()
    if rounds and not config.evaluates(rounds[-1].round):
        cells = rounds[-1].model_dump()
        kept = {key: value for key, value in cells.items() if not key.startswith(_OF_EVALUATION)}
        rounds = [*rounds[:-1], RoundRow.model_validate(kept)]
    watched = column(metric.validation, config.has_personal_models)
    for row in rounds:
        watch = watch.after(getattr(row, watched, None), config.stop, metric)
    return replace(state, watch=watch), rounds
