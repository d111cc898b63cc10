"""Training several users in one call, on an engine that has lanes."""

import time
from collections.abc import Iterator, Sequence

from fedpace.client.data import StackedSamples
from fedpace.client.engines.base import CohortEngine, Lane
from fedpace.client.training import batch_order
from fedpace.common.model.weights import DeviceUpdate
from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.training import TrainRequest, TrainResult


def grouped(questions: Sequence[Request]) -> Iterator[range]:
    """The places of neighbours that can share a call. Any other question stands alone."""
    first = 0
    for place, question in enumerate(questions[1:], start=1):
        if not (_fit(questions[first], question, place - first)):
            yield range(first, place)
            first = place
    if questions:
        yield range(first, len(questions))


def wants_lanes(question: Request) -> bool:
    """A user who has a clock to keep, or weights of its own, trains alone."""
    task = question.content
    if not isinstance(task, TrainRequest):
        return False
    return task.padding.lanes > 1 and not (task.is_timed or task.model.personal or task.pool)


def _fit(first: Request, other: Request, taken: int) -> bool:
    if not (wants_lanes(first) and wants_lanes(other) and first.weights is other.weights):
        return False
    ours, theirs = first.content, other.content
    assert isinstance(ours, TrainRequest) and isinstance(theirs, TrainRequest)
    alike = (first.correction is None) == (other.correction is None)
    return alike and ours.padding == theirs.padding and taken < ours.padding.lanes


def train_together(
    engine: CohortEngine,
    stock: StackedSamples,
    tasks: list[TrainRequest],
    questions: Sequence[Request],
) -> list[tuple[DeviceUpdate, TrainResult]]:
    """Each user's seconds are those of the whole call."""
    start = time.monotonic()
    group = [
        Lane(
            task,
            asked.correction,
            batch_order(engine, len(stock.spans[task.user]), task).take(task.steps),
        )
        for task, asked in zip(tasks, questions, strict=True)
    ]
    stack, losses = engine.train_together(questions[0].weights, stock, group)
    seconds = time.monotonic() - start
    results = (
        TrainResult(steps=lane.task.steps, loss=loss / max(1, len(lane.plan[0])), seconds=seconds)
        for lane, loss in zip(group, losses, strict=True)
    )
    return [(DeviceUpdate(stack, lane), result) for lane, result in enumerate(results)]
