"""The built-in client parts, and the order in which a trip passes through them."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import override

from fedpace.client.secure import Keyring
from fedpace.client.training import batch_order
from fedpace.client.trips import Trip
from fedpace.common.data.schema import Schema
from fedpace.common.model.partition import PERSONAL_WEIGHTS, personal_model
from fedpace.common.model.submodel import Slice
from fedpace.common.model.weights import join, pack
from fedpace.common.objective import PREVIOUS_MODEL
from fedpace.common.parts import ClientPart, UserState
from fedpace.common.protocol import compression
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.messages import Personal
from fedpace.common.protocol.training import VARIATE, TrainRequest, weight_of
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import apply_masks
from fedpace.common.tasks.base import Task
from fedpace.common.tasks.registry import task_of


def parts_for(
    request: TrainRequest, schema: Schema, custom: ClientPart[Trip] | None, keys: Keyring
) -> list[ClientPart[Trip]]:
    """Return the parts that a request asks for, in the order in which their hooks run."""
    parts: list[ClientPart[Trip]] = []
    if request.fault and request.fault.flips_labels:
        parts.append(FlippedLabels(schema))
    if request.keeps_previous:
        parts.append(PreviousModel())
    if personal := request.model.personal:
        parts.append((PersonalLayers if personal.pull is None else Ditto)(personal))
    if request.inexactness or request.loss_rms:
        parts.append(Measurements(task_of(schema)))
    has_variate = request.fixed_point and request.fixed_point.variates
    parts += [SubtractVariate()] if has_variate else []
    parts += [custom] if custom else []
    if request.fault and request.fault.factor is not None:
        parts.append(ScaledUpdate(request.fault.factor))
    parts += [UpdateVariate()] if has_variate else []
    if request.compression.method != "none":
        parts.append(Compression())
    if request.fixed_point:
        parts.append(Masking(keys))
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


class PreviousModel(ClientPart[Trip]):
    """Keeps each user's trained model for its next trip, as MOON's objective needs."""

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        if (values := trip.given_state.get(PREVIOUS_MODEL)) is not None:
            parts = np.split(values, np.cumsum([array.size for array in trip.start])[:-1])
            pairs = zip(parts, trip.start, strict=True)
            trip.previous = [part.reshape(like.shape).astype(like.dtype) for part, like in pairs]

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        state[PREVIOUS_MODEL] = join(trip.trained)


@dataclass
class FlippedLabels(ClientPart[Trip]):
    """A faulty user that trains with its classes in reverse order, or its targets negated."""

    schema: Schema

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        y = task_of(self.schema).flipped((samples := trip.read()).y)
        trip.read = lambda: samples._replace(y=y)


@dataclass
class ScaledUpdate(ClientPart[Trip]):
    """A faulty user that multiplies its delta."""

    factor: float

    @override
    @np.errstate(all="ignore")
    def after_training(self, trip: Trip, state: UserState) -> None:
        trip.delta = self.factor * trip.delta
        trip.apply_delta()


@dataclass
class Measurements(ClientPart[Trip]):
    """The measures that the server asks for. Their time is reported apart from the training's."""

    task: Task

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
        losses = self.task.sample_losses(trip.engine.outputs(trip.start, x[rows]), y[rows])
        return float(np.sqrt(np.square(losses).mean()))


class Compression(ClientPart[Trip]):
    """Sends the delta in fewer bytes. Error feedback carries what was left out to the next trip."""

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        method, trainable, delta = trip.task.compression, trip.view.trainable, trip.delta
        size, held = self._place(trip)
        if (residual := trip.given_state.get(RESIDUAL)) is not None:
            delta = delta + residual[held]
        encoded = compression.encode(delta, method)
        if method.error_feedback:
            state[RESIDUAL] = np.zeros(size, np.float32) if residual is None else residual.copy()
            state[RESIDUAL][held] = delta - compression.decode(encoded, trainable.size, method)
        trip.upload = encoded + trainable.others(trip.view.extract(trip.trained))

    def _place(self, trip: Trip) -> tuple[int, Any]:
        """Return the residual's size and the trip's part of it. It spans the full model, since the
        user's next sub-model may be another."""
        if not (trip.task.channels and (structure := trip.engine.structure)):
            return trip.view.trainable.size, slice(None)
        size = structure.trainable.size
        return size, Slice(structure, trip.task.channels).extract_vector(np.arange(size))


class SubtractVariate(ClientPart[Trip]):
    """Turns the server's control variate into SCAFFOLD's correction, where users keep their own."""

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        assert trip.correction is not None
        trip.correction = trip.correction - trip.given_state.get(VARIATE, np.float32(0))
        state[VARIATE] = -trip.correction


class UpdateVariate(ClientPart[Trip]):
    """Completes the user's new variate, from the delta as any custom part has left it."""

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        with np.errstate(all="ignore"):
            state[VARIATE] -= trip.delta / (trip.lr * trip.task.effective_steps(trip.steps))


@dataclass
class Masking(ClientPart[Trip]):
    """Sends the delta and the loss as masked integers, for secure aggregation. A replay sends the
    same integers without masks."""

    keys: Keyring

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        task, loss, trip.upload = trip.task, trip.result.loss, []
        encoding = task.fixed_point
        assert encoding
        with np.errstate(all="ignore"):
            steps, trainable = task.effective_steps(trip.steps), trip.view.trainable
            pairs = zip(*map(trip.view.extract, (trip.trained, trip.start)), strict=True)
            deltas = [new.astype(np.float32) - old.astype(np.float32) for new, old in pairs]
            if encoding.per_step:
                deltas = trainable.merge(trip.delta / steps, trainable.others(deltas))
            delta = join(deltas)
        if not (np.isfinite(delta).all() and math.isfinite(loss)):
            if not encoding.clip:
                trip.result = trip.result.model_copy(update={"loss": math.nan})
                return
            # Under privacy a user's data must not decide whether the sum has enough users.
            delta, loss = np.zeros_like(delta), 0
        weight = weight_of(encoding.weighting, trip.steps, trip.samples, task.batch_size)
        values = fixed_point.encode(encoding, delta, weight, loss)
        if variates := encoding.variates:
            weight = weight_of(variates.weighting, trip.steps, trip.samples, task.batch_size)
            values = np.r_[values, fixed_point.encode(variates, trip.delta / steps, weight, 0)]
        if task.masks:
            apply_masks(values, self.keys.masks(task.user, task.masks))
        trip.result, trip.upload = trip.result.model_copy(update={"loss": 0}), [values]
