"""What a run needs of a schedule."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fedpace.server.federation import Federation
from fedpace.server.rounds.evaluation import Evaluation
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.outcome import RoundResult
from fedpace.server.state import ServerState

Train = Callable[[ServerState], tuple[ServerState, Training]]
"""Plays the next round, all but its evaluation."""


class Played(NamedTuple):
    state: ServerState
    outcome: RoundResult
    model_sha256: str
    is_whole: bool = True
    """Otherwise the state has lost its arrays, and is no checkpoint. A last round's is whole."""


def is_over(federation: Federation, state: ServerState) -> bool:
    return state.round >= federation.config.rounds or bool(state.watch.stopped)


def watched(federation: Federation, state: ServerState, scores: Evaluation) -> ServerState:
    metric, stop = federation.metric, federation.config.stop
    return replace(
        state, watch=state.watch.after(scores.metrics.get(federation.watched), stop, metric)
    )
