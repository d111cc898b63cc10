"""Training goes on while the nodes evaluate earlier models, each between two of its own trips. A
round is handed on once it and all before it are scored."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fedpace.common.console import WarningLog
from fedpace.common.model.weights import layout, size_in_bytes
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds import evaluation
from fedpace.server.rounds.outcome import RoundResult
from fedpace.server.schedules.interface import Played, Train, is_over, watched
from fedpace.server.state import ServerState

# Each evaluation that a slow node has yet to reach holds a model.
BACKLOG_BYTES, FEWEST, MOST = 2**27, 4, 64


@dataclass
class _Waiting:
    played: Played
    receipts: list[int] | None
    """Of its evaluation, if it has one."""
    since: float


def overlapped(
    federation: Federation,
    state: ServerState,
    roster: NodeRegistry,
    train: Train,
    notes: WarningLog,
) -> Iterator[Played]:
    limit = min(MOST, max(FEWEST, BACKLOG_BYTES // size_in_bytes(layout(state.weights))))
    queue, backlog, watch, replies = deque[_Waiting](), 0, state.watch, roster.post.replies
    while queue or not is_over(federation, state):
        if is_over(federation, state):
            roster.post.wait()
        else:
            start = time.monotonic()
            state, training = train(state)
            is_scored = federation.evaluates(state)
            if is_scored and backlog >= limit and not is_over(federation, state):
                is_scored = False
                notes.add(
                    f"Evaluations were left out while a node was {limit} of them behind. Raise "
                    "eval.every."
                )
            outcome = RoundResult(training, time.monotonic() - start)
            queue.append(_waiting(federation, state, roster, outcome, is_scored, bool(queue)))
            backlog += is_scored
        while queue and all(receipt in replies for receipt in queue[0].receipts or []):
            waiting = queue.popleft()
            after, outcome = waiting.played.state, waiting.played.outcome
            after = replace(after, watch=watch._replace(stopped=after.watch.stopped))
            if waiting.receipts is not None:
                scores = evaluation.pool(federation, map(replies.pop, waiting.receipts), {})
                seconds = time.monotonic() - waiting.since
                outcome = replace(outcome, evaluation=scores, eval_seconds=seconds)
                after, backlog = watched(federation, after, scores), backlog - 1
            watch = after.watch
            yield waiting.played._replace(state=after, outcome=outcome)
            if watch.stopped:
                return


def _waiting(
    federation: Federation,
    state: ServerState,
    roster: NodeRegistry,
    outcome: RoundResult,
    is_scored: bool,
    is_behind: bool,
) -> _Waiting:
    played = Played(state, outcome, federation.population.model.frozen.model_digest(state.weights))
    if is_scored:
        asked, timeout = (
            evaluation.requests(federation, state, roster),
            federation.config.nodes.timeout,
        )
        return _Waiting(played, [roster.send(each, timeout) for each in asked], time.monotonic())
    # A faulty round may turn out to be the last.
    if is_behind and not state.faulty_rounds:
        bare = ServerState(state.round, [], watch=state.watch, clock=state.clock)
        played = played._replace(state=bare, is_whole=False)
    return _Waiting(played, None, 0)
