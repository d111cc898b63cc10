"""Each round is evaluated before the next begins, where that costs the fleet's clock nothing."""

import time
from collections.abc import Iterator

from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds import evaluation
from fedpace.server.rounds.outcome import RoundResult
from fedpace.server.schedules.interface import Played, Train, is_over, watched
from fedpace.server.state import ServerState


def in_turn(
    federation: Federation, state: ServerState, roster: NodeRegistry, train: Train
) -> Iterator[Played]:
    while not is_over(federation, state):
        after, outcome = play_round(federation, state, roster, train)
        if not roster.anyone_connected():
            # A round that lost everyone says nothing about the run, so it gets another go.
            after, outcome = play_round(federation, state, roster, train)
        state = after
        yield Played(state, outcome, federation.population.model.frozen.model_digest(state.weights))


def play_round(
    federation: Federation, state: ServerState, roster: NodeRegistry, train: Train
) -> tuple[ServerState, RoundResult]:
    roster.wait_for_anyone()
    start = time.monotonic()
    state, training = train(state)
    seconds = time.monotonic() - start
    if not federation.evaluates(state):
        return state, RoundResult(training, seconds)

    start = time.monotonic()
    roster.look_around()
    scores = evaluation.evaluate(federation, state, roster)
    return watched(federation, state, scores), RoundResult(
        training, seconds, scores, time.monotonic() - start
    )
