"""The built-in client parts, and the order in which a trip passes through them."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.client.secure import SecAggClient
from fedpace.client.training import batch_order
from fedpace.client.trips import Trip
from fedpace.common.errors import RunError
from fedpace.common.model.partition import PERSONAL_WEIGHTS, personal_model
from fedpace.common.model.weights import Vector, join, pack
from fedpace.common.parts import STATE_PREFIX, ClientPart, UserState, initial_state
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol import compression
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.messages import Personal
from fedpace.common.protocol.training import TrainRequest, weight_of
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import apply_masks
from fedpace.common.tasks.base import Task


def parts_for(
    task: TrainRequest, kind: Task, custom: "CustomPart | None", node_secret: bytes
) -> list[ClientPart[Trip]]:
    """Return the parts that a request asks for, in the order in which their hooks run."""
    parts: list[ClientPart[Trip]] = []
    if personal := task.model.personal:
        parts.append((PersonalLayers if personal.pull is None else Ditto)(personal))
    if task.inexactness or task.loss_rms:
        parts.append(Measurements(kind))
    if custom:
        parts.append(custom)
    if task.compression.method != "none":
        parts.append(Compression())
    if task.fixed_point:
        parts.append(Masking(node_secret))
    return parts


@dataclass
class PersonalLayers(ClientPart[Trip]):
    """Layers that each user trains on from where it left them, as in FedPer and FedBN."""

    personal: Personal

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        packed = trip.given_state.get(PERSONAL_WEIGHTS)
        trip.start = personal_model(trip.start, self.personal, packed)

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        state[PERSONAL_WEIGHTS] = pack([trip.trained[p] for p in self.personal.positions])


@dataclass
class Ditto(ClientPart[Trip]):
    """A second model for each user, pulled to the global one: Li et al. 2021, arXiv:2012.04221."""

    personal: Personal

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        weights = personal_model(trip.start, self.personal, trip.given_state.get(PERSONAL_WEIGHTS))
        task = trip.task.model_copy(update={"mu": self.personal.pull})
        trip.companions.append(trip.engine.begin(weights, trip.read(), task, None, trip.start))

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        state[PERSONAL_WEIGHTS] = pack(trip.companions[0].weights())


@dataclass
class Measurements(ClientPart[Trip]):
    """The measures that the server asks for. Their time is reported apart from the training's."""

    kind: Task

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        start = time.monotonic()
        found = {
            "inexactness": self._inexactness(trip) if trip.task.inexactness else None,
            "loss_rms": self._loss_rms(trip) if trip.task.loss_rms else None,
            "measuring_seconds": time.monotonic() - start,
        }
        trip.result = trip.result.model_copy(update=found)

    def _inexactness(self, trip: Trip) -> float | None:
        """Return FedProx's gamma: the share of the local objective's gradient that is left."""
        engine, samples, start, end = trip.engine, trip.read(), trip.start, trip.trained
        proximal = trip.task.mu * (engine.trainable.vector(end) - engine.trainable.vector(start))
        gradients = (
            engine.gradient(start, samples, start),
            engine.gradient(end, samples, start) + proximal,
        )
        before, after = (np.square(gradient, dtype=np.float64).sum() for gradient in gradients)
        return float(np.sqrt(after / before)) if before else None

    @np.errstate(all="ignore")
    def _loss_rms(self, trip: Trip) -> float:
        x, y, *_ = trip.read()
        rows = np.unique(batch_order(trip.engine, len(y), trip.task).take(trip.steps)[0])
        losses = self.kind.sample_losses(trip.engine.outputs(trip.start, x[rows]), y[rows])
        return float(np.sqrt(np.square(losses).mean()))


@dataclass
class CustomPart(ClientPart[Trip]):
    """A user's `ClientPart`. It sees only its own state, and what it leaves behind is checked."""

    part: ClientPart
    name: str

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        with wrap_user_errors(f"The client part {self.name} fails", self.name, RunError):
            first = initial_state(self.part, trip.view.trainable.size)
        state |= {key: np.array(trip.given_state.get(key, array)) for key, array in first.items()}
        trip.correction = None if trip.correction is None else trip.correction.copy()
        self._call("before_training", trip, state)
        if trip.correction is not None:
            trip.correction = self._vector(trip, "correction")

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        before = trip.delta.copy()
        self._call("after_training", trip, state)
        trip.delta = self._vector(trip, "delta")
        # Adding an unchanged delta back would move the trained weights' low bits.
        if not np.array_equal(trip.delta, before):
            view, trained = trip.view, trip.trained
            shared = view.extract(trained)
            merged = view.trainable.merge(trip.weights + trip.delta, view.trainable.others(shared))
            arrays = [np.asarray(new, old.dtype) for new, old in zip(merged, shared, strict=True)]
            trip.output = view.embed(trained, arrays)

    def _call(self, hook: str, trip: Trip, state: UserState) -> None:
        ours = {
            k.removeprefix(STATE_PREFIX): v for k, v in state.items() if k.startswith(STATE_PREFIX)
        }
        before: dict[str, Any] = {key: (array.shape, array.dtype) for key, array in ours.items()}
        with wrap_user_errors(f"The client part {self.name} fails in {hook}", self.name, RunError):
            if getattr(self.part, hook)(trip, ours) is not None:
                raise TypeError("it returns a value. Change `trip` and `state` in place instead")
            if {key: np.shape(value) for key, value in ours.items()} != {
                key: shape for key, (shape, _) in before.items()
            }:
                raise ValueError("`state` must keep the names and shapes that init_state gives")
            for key, (_, dtype) in before.items():
                array = np.asarray(ours[key]).astype(dtype, casting="same_kind", copy=False)
                state[STATE_PREFIX + key] = array

    def _vector(self, trip: Trip, name: str) -> Vector:
        value, size = np.asarray(getattr(trip, name)), trip.view.trainable.size
        if value.shape != (size,) or value.dtype.kind not in "biuf":
            raise RunError(
                f"The client part {self.name} sets trip.{name} to the shape {value.shape}. It must "
                f"be a vector of {size} numbers."
            )
        return value.astype(np.float32, copy=False)


class Compression(ClientPart[Trip]):
    """Sends the delta in fewer bytes. Error feedback carries what was left out to the next trip."""

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        method, trainable, delta = trip.task.compression, trip.view.trainable, trip.delta
        if RESIDUAL in trip.given_state:
            delta = delta + trip.given_state[RESIDUAL]
        encoded = compression.encode(delta, method)
        if method.error_feedback:
            state[RESIDUAL] = delta - compression.decode(encoded, trainable.size, method)
        trip.upload = encoded + trainable.others(trip.view.extract(trip.trained))


@dataclass
class Masking(ClientPart[Trip]):
    """Sends the delta and the loss as masked integers, for secure aggregation. A replay sends the
    same integers without masks."""

    node_secret: bytes

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        task, loss, trip.upload = trip.task, trip.result.loss, []
        encoding = task.fixed_point
        assert encoding
        with np.errstate(all="ignore"):
            delta = join(trip.trained) - join(trip.start)
        if not (np.isfinite(delta).all() and math.isfinite(loss)):
            if not encoding.clip:
                trip.result = trip.result.model_copy(update={"loss": math.nan})
                return
            # Under privacy a user's data must not decide whether the sum has enough users.
            delta, loss = np.zeros_like(delta), 0
        weight = weight_of(encoding.weighting, trip.steps, trip.samples, task.batch_size)
        values = fixed_point.encode(encoding, delta, weight, loss)
        if task.masks:
            client = SecAggClient.restore(self.node_secret, task.user, task.masks.keys)
            apply_masks(values, client.masks(task.masks.neighbours))
        trip.result, trip.upload = trip.result.model_copy(update={"loss": 0}), [values]
