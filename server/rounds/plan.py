"""A round's plan, and the tasks that go out for it."""

from dataclasses import dataclass
from typing import Self

from common.config import Config
from common.model.weights import Vector
from common.protocol.counting import padded_rows
from common.protocol.envelopes import Question
from common.protocol.messages import Padding, TrainTask
from server.algorithms.merging import Merger
from server.federation import Federation
from server.nodes.roster import Request, Roster
from server.population import Population
from server.state import ServerState
from server.timing.interface import Allotment
from server.timing.trips import Failure, Trip

_ABSENCES = {
    "vacant": Failure("lost", "the node is not connected"),
    "busy": Failure("late", "the node is busy with an earlier round"),
}


@dataclass(frozen=True)
class Plan:
    merger: Merger
    trips: list[Trip]
    """As expected, for the whole cohort, in summing order."""
    tasks: dict[int, TrainTask]
    """For those who are asked, by their places in `trips`."""
    requests: list[Request]
    """One for each task."""
    patience: float
    """Seconds to wait for each reply."""

    @classmethod
    def of(
        cls,
        federation: Federation,
        state: ServerState,
        merger: Merger,
        allotments: list[Allotment],
        trips: list[Trip],
        corrections: list[Vector | None],
    ) -> Self:
        config, slot_of = federation.config, federation.population.slot_of
        tasks = {
            place: _task(federation, allotments[place], merger.mu)
            for place, trip in enumerate(trips)
            if trip.counts(config)
        }
        requests = [
            Request(slot_of[task.user], Question(task, state.weights, corrections[place]))
            for place, task in tasks.items()
        ]
        return cls(merger, trips, tasks, requests, _patience(config, list(tasks.values())))


def unless_absent(trip: Trip, population: Population, roster: Roster) -> Trip:
    absence = roster.absence(population.slot_of[trip.job.user])
    return trip.failed(_ABSENCES[absence]) if absence else trip


def _task(federation: Federation, allotment: Allotment, mu: float) -> TrainTask:
    config, train, job = federation.config, federation.config.train, allotment.expected.job
    return TrainTask(
        model=federation.population.use,
        seed=config.seed,
        round=job.round,
        user=job.user,
        validation=config.eval.validation,
        steps=allotment.expected.steps,
        batch_size=job.batch_size,
        lr=train.lr_in(job.round),
        mu=mu,
        momentum=train.momentum,
        adam=train.optimizer == "adam",
        weight_decay=train.weight_decay,
        clip=train.clip,
        deadline=allotment.deadline,
        send_partial=config.algorithm.partial_work == "keep",
        throttle=allotment.throttle,
        compression=config.compression,
        inexactness=config.measure.inexactness and config.evaluates(job.round),
        padding=Padding(
            lanes=federation.population.lanes, rows=padded_rows(train.batch_size, job.samples)
        ),
    )


def _patience(config: Config, tasks: list[TrainTask]) -> float:
    link = max((task.throttle.link_seconds(True) for task in tasks if task.throttle), default=0)
    deadline = max((task.deadline for task in tasks if task.deadline), default=None)
    return link + (deadline + config.stragglers.grace if deadline else config.nodes.timeout)
