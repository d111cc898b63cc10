"""Scoring users on a node. Only sums and counts come out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from client.engines.interface import Engine
from common.data.dataset import Samples
from common.data.schema import Schema
from common.model.weights import Weights
from common.protocol.messages import EvaluateTask, Score, Tally
from common.tasks import counters
from common.tasks.choice import task_of
from common.tasks.metrics import METRICS


def score_users(
    engine: Engine, weights: Weights, users: Iterable[Samples], schema: Schema, asked: EvaluateTask
) -> tuple[list[Score], Tally]:
    """The labels are as they are stored."""
    task, seen = task_of(schema), []

    def noted() -> Iterator[Samples]:
        for x, y in users:
            wanted = len(y) and task.needs_outputs(asked.metric)
            seen.append((engine.outputs(weights, x) if wanted else None, y))
            yield Samples(x, schema.model_targets(y))

    scores, cells, guessed, counted = [], Counter[int](), 0, counters.Exact()
    for sums, (outputs, y) in zip(engine.score(weights, noted()), seen, strict=True):
        is_compiled = len(y) and asked.metric not in METRICS
        value = engine.metric_values(sums.counters)[asked.metric] if is_compiled else None
        score = Score(samples=len(y), correct=sums.correct, loss_sum=sums.loss, value=value)
        if len(y):
            score, own = task.assess(asked.metric, score, outputs, y, asked.guess)
            cells.update(own.cells)
            guessed += own.guessed
            counted = counters.add([counted, counters.exact(sums.counters)])
        scores.append(score)
    # Sorted, since the order in which cells were first met would follow the samples.
    return scores, Tally(cells=dict(sorted(cells.items())), guessed=guessed, counters=counted)
