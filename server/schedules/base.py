"""The interface of a schedule, which runs rounds and evaluates their models until the run ends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fedpace.common.tasks.metrics import column
from fedpace.server.ledger import Evaluation, RoundResult
from fedpace.server.rounds.evaluation import evaluate
from fedpace.server.rounds.round import Parts
from fedpace.server.state import ServerState
from fedpace.server.storage.journal import Journal, StoredRound


class FinishedRound(NamedTuple):
    """A round that is ready to be stored."""

    state: ServerState
    result: RoundResult
    model_sha256: str
    is_checkpoint: bool = True
    """False if the state's arrays were dropped to save memory. The last round keeps them."""


class Schedule(ABC):
    """Runs rounds. By default each is evaluated before the next starts, at no cost to the clock."""

    def __init__(self, parts: Parts, skips_evaluation: Callable[[int], bool] | None = None) -> None:
        self._parts, self._federation = parts, parts.federation
        self._config, self._nodes = parts.federation.config, parts.federation.nodes
        self._skips_evaluation = skips_evaluation

    @abstractmethod
    def run_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        """Run the round after `state`, all but its evaluation."""

    def rounds(self, state: ServerState, journal: Journal | None = None) -> Iterator[FinishedRound]:
        """Yield each round after `state` until the run is over. With a journal, a round whose
        model was sent out is never run again."""
        while not self.is_over(state):
            after, result = self._run_and_evaluate(state, journal)
            if not self._nodes.any_connected():
                # A round that lost every node says nothing about the run, so it is run again.
                after, result = self._run_and_evaluate(state, journal)
            yield self._finished(state := after, result)

    def is_over(self, state: ServerState) -> bool:
        """Return whether no round follows `state`."""
        return state.round >= self._config.rounds or bool(state.stopping.stopped)

    def _run_and_evaluate(
        self, state: ServerState, journal: Journal | None
    ) -> tuple[ServerState, RoundResult]:
        self._nodes.wait_for_any()
        if stored := journal and journal.after(state.round):
            state, result = stored[0], RoundResult.of(stored[1])
        else:
            state, result = self._timed_round(state)
        if not self._is_due(state):
            return state, result
        if journal and not stored:
            journal.store(state, StoredRound.model_validate(vars(result)))
        start = time.monotonic()
        self._nodes.refresh()
        return self._scored(
            state, result, self._nodes.run(evaluate(self._federation, state)), start
        )

    def _timed_round(self, state: ServerState) -> tuple[ServerState, RoundResult]:
        start = time.monotonic()
        state, result = self.run_round(state)
        return state, replace(result, seconds=time.monotonic() - start)

    def _is_due(self, state: ServerState) -> bool:
        if self.is_over(state):
            return True
        is_skipped = self._skips_evaluation and self._skips_evaluation(state.round)
        return self._config.evaluates(state.round) and not is_skipped

    def _scored(
        self, state: ServerState, result: RoundResult, scores: Evaluation, start: float
    ) -> tuple[ServerState, RoundResult]:
        config, metric = self._config, self._federation.metric
        score = scores.metrics.get(column(metric.validation, config.has_personal_models))
        state = replace(state, stopping=state.stopping.after(score, config.stop, metric))
        return state, replace(result, evaluation=scores, eval_seconds=time.monotonic() - start)

    def _finished(self, state: ServerState, result: RoundResult) -> FinishedRound:
        digest = self._federation.population.model.frozen.model_digest(state.weights)
        return FinishedRound(state, result, digest)
