"""Noticing that a run has gone wrong."""

import math

from fedpace.common.console import WarningLog
from fedpace.common.errors import RunError
from fedpace.common.model.weights import all_finite
from fedpace.server.algorithms.merging import NOT_FINITE
from fedpace.server.federation import Federation
from fedpace.server.rounds.outcome import RoundResult
from fedpace.server.state import ServerState

# A test loss this many times that of guessing is worth a warning.
SUSPECT_LOSS = 100
ADVICE = "Try a lower train.lr. If the data is not scaled, prepare it with --scale standard."


def diagnose(
    federation: Federation, state: ServerState, outcome: RoundResult, notes: WarningLog
) -> str | None:
    """Why the run has diverged, if it has. Raises if its nodes do nothing but fail."""
    is_private = federation.config.privacy.clip is not None
    if outcome.evaluation and (loss := outcome.evaluation.metrics.get("test_loss")) is not None:
        # Under privacy, one user's test data must not decide at which round the model comes out.
        if not (math.isfinite(loss) or (is_private and all_finite(state.weights))):
            return f"The run diverged: round {state.round} has no finite test loss. {ADVICE}"
        guessing = (
            None if federation.population.model.has_custom_loss else federation.task.guessing_loss
        )
        if not math.isfinite(loss) or loss > SUSPECT_LOSS * (guessing or math.inf):
            notes.add(
                f"The run may have diverged: its test loss passed {SUSPECT_LOSS} times that of "
                f"guessing. {ADVICE}"
            )
    own = outcome.evaluation.metrics.get("personal_loss", 0) if outcome.evaluation else 0
    if not math.isfinite(own):
        notes.add(
            "Some users' own models have diverged, so the personal scores mean little. Try a lower "
            "eval.finetune_lr or train.lr."
        )
    # Enough replies that one bad node among good ones is unlikely to explain them all.
    faults, cohort = outcome.training.faults, len(outcome.training.ledger)
    limit = min(federation.config.rounds, max(3, math.ceil(10 / max(1, cohort))))
    if state.faulty_rounds < limit or not faults:
        return None
    if NOT_FINITE in faults and not is_private:
        return f"The run diverged: by round {state.round} users send only NaN or inf. {ADVICE}"
    raise RunError(f"No reply was usable for {limit} rounds: {faults[0].rstrip('.')}.")
