"""Running a user's client part, and checking what it does to a trip."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import get_protocol_members, override

from fedpace.client.trips import Trip
from fedpace.common.errors import RunError
from fedpace.common.model.weights import Vector
from fedpace.common.parts import STATE_PREFIX, ClientPart, LocalTrip, UserState, initial_state
from fedpace.common.plugins import wrap_user_errors

_READABLE = get_protocol_members(LocalTrip)


class _GuardedTrip:
    """A trip as one hook sees it. An assignment that would have no effect is an error."""

    def __init__(self, trip: Trip, writable: str) -> None:
        vars(self).update(_trip=trip, _writable=writable)

    def __getattr__(self, name: str) -> Any:
        if name not in _READABLE:
            raise AttributeError(f"a trip has no {name}. It has {', '.join(sorted(_READABLE))}")
        return getattr(self._trip, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != self._writable:
            raise AttributeError(
                f"it sets trip.{name}, and this hook can set only trip.{self._writable}"
            )
        setattr(self._trip, name, value)


@dataclass
class CustomClientPart(ClientPart[Trip]):
    """A user's `ClientPart`. It sees only its own state, and what it leaves behind is checked."""

    part: ClientPart
    name: str

    @override
    def before_training(self, trip: Trip, state: UserState) -> None:
        with wrap_user_errors(f"The client part {self.name} fails", self.name, RunError):
            first = initial_state(self.part, trip.view.trainable.size)
        state |= {key: np.array(trip.given_state.get(key, array)) for key, array in first.items()}
        trip.correction = None if trip.correction is None else trip.correction.copy()
        self._call("before_training", _GuardedTrip(trip, "correction"), state)
        if trip.correction is not None:
            trip.correction = self._vector(trip, "correction")

    @override
    def after_training(self, trip: Trip, state: UserState) -> None:
        before = trip.delta.copy()
        self._call("after_training", _GuardedTrip(trip, "delta"), state)
        trip.delta = self._vector(trip, "delta")
        # Adding an unchanged delta back would move the trained weights' low bits.
        if not np.array_equal(trip.delta, before):
            trip.apply_delta()

    def _call(self, hook: str, trip: _GuardedTrip, state: UserState) -> None:
        ours = {
            k.removeprefix(STATE_PREFIX): v for k, v in state.items() if k.startswith(STATE_PREFIX)
        }
        before: dict[str, Any] = {key: (array.shape, array.dtype) for key, array in ours.items()}
        with wrap_user_errors(f"The client part {self.name} fails in {hook}", self.name, RunError):
            if getattr(self.part, hook)(trip, ours) is not None:
                raise TypeError("it returns a value. Change `trip` and `state` in place instead")
            found = {key: np.shape(value) for key, value in ours.items()}
            if found != (wanted := {key: shape for key, (shape, _) in before.items()}):
                raise ValueError(
                    f"`state` must keep the names and shapes that init_state gives, {wanted}, and "
                    f"it now has {found}"
                )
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
