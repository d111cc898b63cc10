"""Users' trips on a node: from the model that each is given to the response that it sends."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from fedpace.client.budget import Budget
from fedpace.client.data import StackedSamples, TrainingSamples
from fedpace.client.engines.base import CohortEngine, Engine, Lane, LocalTrainer
from fedpace.client.training import batch_order, train
from fedpace.common.model.partition import shared_view
from fedpace.common.model.weights import DeviceUpdate, Vector, Weights
from fedpace.common.parts import ClientPart, UserState
from fedpace.common.protocol.messages import Request, Response
from fedpace.common.protocol.training import TrainRequest, TrainResult


class Trip:
    """One user's trip while it passes through the client parts. It is their `LocalTrip`."""

    def __init__(
        self, engine: Engine, request: Request, read: Callable[[], TrainingSamples], samples: int
    ) -> None:
        assert isinstance(request.content, TrainRequest)
        self.engine, self.task, self.read = engine, request.content, read
        self.user, self.round, self.lr = self.task.user, self.task.round, self.task.lr
        self.samples, self.steps = samples, 0
        self.view = shared_view(engine.trainable, self.task.model.personal)
        self.start, self.correction = request.weights, request.correction
        self.given_state = request.client_state
        self.companions: list[LocalTrainer] = []
        """Other models that take each of the user's batches."""
        self.previous: Weights | None = None
        """The model with which the user's last accepted trip ended, if it keeps that."""
        self.result = TrainResult(steps=0, loss=0, seconds=0)
        self.output: Weights | DeviceUpdate = []
        self._delta: Vector | None = None
        self.upload: Weights | None = None
        """The arrays to send, if they are not the trained shared weights."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """The random numbers of a custom part."""
        return self.task.stream("client part")

    @cached_property
    def weights(self) -> Vector:
        """The shared trainable weights that the user was given."""
        vector = self.view.trainable.vector(self.view.extract(self.start))
        vector.flags.writeable = False
        return vector

    @property
    def trained(self) -> Weights:
        """The whole trained model, which is fetched from the device if it is there."""
        if isinstance(self.output, DeviceUpdate):
            self.output = self.output.fetch()
        if not self.output:
            raise AttributeError("there is no delta before training. Read it in after_training")
        return self.output

    @property
    def delta(self) -> Vector:
        """The change in the shared trainable weights."""
        if self._delta is None:
            self._delta = self.view.trainable.vector(self.view.extract(self.trained)) - self.weights
        return self._delta

    @delta.setter
    def delta(self, value: Vector) -> None:
        self._delta = value

    def apply_delta(self) -> None:
        """Make the trained weights agree with a delta that a part has changed."""
        view, shared = self.view, self.view.extract(self.trained)
        merged = view.trainable.merge(self.weights + self.delta, view.trainable.others(shared))
        arrays = [np.asarray(new, old.dtype) for new, old in zip(merged, shared, strict=True)]
        self.output = view.embed(self.trained, arrays)

    def full_correction(self) -> Vector | None:
        """Return the correction for all trainable weights, with zeros for the personal ones."""
        whole, shared = self.engine.trainable, self.view.trainable
        if self.correction is None or shared is whole:
            return self.correction
        zeros = [np.zeros(array.shape, np.float32) for array in self.start]
        terms = shared.merge(self.correction, shared.others(self.view.extract(zeros)))
        return whole.vector(self.view.embed(zeros, terms))


def run_trips(
    trips: Sequence[Trip],
    parts: Sequence[ClientPart[Trip]],
    train_all: Callable[[Sequence[Trip]], None],
) -> list[Response]:
    """Take each trip through the parts, train them, and return their responses."""
    states: list[UserState] = [{} for _ in trips]
    for trip, state in zip(trips, states, strict=True):
        for part in parts:
            part.before_training(trip, state)
    train_all(trips)
    return [_finish(trip, parts, state) for trip, state in zip(trips, states, strict=True)]


def _finish(trip: Trip, parts: Sequence[ClientPart[Trip]], state: UserState) -> Response:
    task, trip.steps = trip.task, trip.result.steps
    sends = trip.steps == task.steps or (trip.steps > 0 and task.send_partial)
    if task.throttle:
        time.sleep(task.throttle.link_seconds(sends))
    if not sends:
        # Under secure aggregation no loss may travel outside the mask.
        return Response(trip.result.model_copy(update={"loss": 0} if task.fixed_point else {}))
    for part in parts:
        part.after_training(trip, state)
    if trip.upload is None and isinstance(trip.output, DeviceUpdate):
        return Response(trip.result, resident=trip.output, client_state=state)
    arrays = trip.view.extract(trip.trained) if trip.upload is None else trip.upload
    return Response(trip.result, arrays, client_state=state)


def train_in_turn(trips: Sequence[Trip], step_rate: float | None) -> None:
    """Train each user alone, at no more than the node's or the imitated device's speed."""
    for trip in trips:
        throttle = trip.task.throttle
        rates = (
            step_rate and step_rate / (1 + len(trip.companions)) / trip.task.step_cost,
            throttle.step_rate if throttle else None,
        )
        trip.output, trip.result = train(
            trip.engine,
            trip.start,
            trip.read(),
            trip.task,
            trip.full_correction(),
            min(filter(None, rates), default=None),
            trip.companions,
            trip.previous,
        )


def train_within(
    budget: Budget, train_all: Callable[[Sequence[Trip]], None], trips: Sequence[Trip]
) -> None:
    """Train a site for as many steps as its privacy budget allows, and count those that it took.
    Its loss has no noise, so it stays here."""
    (trip,) = trips
    asked, trip.task = trip.task, trip.task.model_copy(update={"steps": budget.allowed})
    train_all(trips)
    budget.spend(trip.result.steps)
    trip.task = asked
    trip.result = trip.result.model_copy(update={"loss": 0, "steps_spent": budget.spent})


def train_together(trips: Sequence[Trip], engine: CohortEngine, stacked: StackedSamples) -> None:
    """Train the users in one call, each in a lane. Each reports the seconds of the whole call."""
    start = time.monotonic()
    lanes = [
        Lane(t.task, t.correction, batch_order(engine, t.samples, t.task).take(t.task.steps))
        for t in trips
    ]
    stack, losses = engine.train_together(trips[0].start, stacked, lanes)
    seconds = time.monotonic() - start
    for index, (trip, lane, loss) in enumerate(zip(trips, lanes, losses, strict=True)):
        mean = loss / max(1, len(lane.plan[0]))
        trip.output = DeviceUpdate(stack, index)
        trip.result = TrainResult(steps=trip.task.steps, loss=mean, seconds=seconds)


def grouped(requests: Sequence[Request]) -> Iterator[range]:
    """Yield the indices of consecutive requests that can share a call. Others stand alone."""
    first = 0
    for index, request in enumerate(requests[1:], start=1):
        if not _can_share(requests[first], request, index - first):
            yield range(first, index)
            first = index
    if requests:
        yield range(first, len(requests))


def wants_lanes(request: Request) -> bool:
    """Return whether it may train in a lane. A user with a clock, personal weights, a custom
    part or DP-SGD trains alone."""
    task = request.content
    if not isinstance(task, TrainRequest):
        return False
    is_alone = task.is_timed or task.model.personal or task.model.part or task.pool or task.dp_sgd
    return task.padding.lanes > 1 and not (is_alone or task.keeps_previous)


def _can_share(first: Request, other: Request, taken: int) -> bool:
    if not (wants_lanes(first) and wants_lanes(other) and first.weights is other.weights):
        return False
    if first.view is not other.view:
        return False
    ours, theirs = first.content, other.content
    assert isinstance(ours, TrainRequest) and isinstance(theirs, TrainRequest)
    alike = (first.correction is None) == (other.correction is None)
    return alike and ours.padding == theirs.padding and taken < ours.padding.lanes
