"""Scoring users on a node. Only sums and counts come out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from client.engines.interface import Engine
from common.data.dataset import Samples
from common.data.schema import Schema
from common.model.weights import Weights
from common.protocol.messages import EvaluateTask, Score, Tally
from common.tasks.choice import metric_for, task_of


def score_users(
    engine: Engine, weights: Weights, users: Iterable[Samples], schema: Schema, asked: EvaluateTask
) -> tuple[list[Score], Tally]:
    """The labels are as they are stored."""
    task, metric, seen = task_of(schema), metric_for(asked.metric, schema), []

    def noted() -> Iterator[Samples]:
        for x, y in users:
            wanted = len(y) and task.needs_outputs(metric)
            seen.append((engine.outputs(weights, x) if wanted else None, y))
            yield Samples(x, schema.model_targets(y))

    scores, cells, guessed = engine.score(weights, noted()), Counter[int](), 0
    for index, (outputs, y) in enumerate(seen):
        if len(y):
            scores[index], own = task.assess(metric, scores[index], outputs, y, asked.guess)
            cells.update(own.cells)
            guessed += own.guessed
    # Sorted, since the order in which cells were first met would follow the samples.
    return scores, Tally(cells=dict(sorted(cells.items())), guessed=guessed)
