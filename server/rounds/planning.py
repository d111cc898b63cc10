"""The planners during one round: what they are told, and checks on what they decide."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from fedpace.common.errors import RunError
from fedpace.common.plugins import wrap_user_errors
from fedpace.server.federation import Federation
from fedpace.server.planning.base import FinishedTrip, PlannedTrip, Planner
from fedpace.server.state import PartState, ServerState
from fedpace.server.trips import TripPlan, TripResult, plan_trips

# The name under which checkpoints know a custom planner.
CUSTOM_NAME = "planner"


class Planning:
    """Plans trips as the config asks, and then lets each planner in turn change them."""

    def __init__(
        self, planners: Mapping[str, Planner], federation: Federation, state: ServerState
    ) -> None:
        self._planners, self._federation, self._config = planners, federation, federation.config
        self._name = self._config.train.planner or ""
        for name, planner in planners.items():
            with self._errors_of("cannot be given its attributes"):
                planner.options = MappingProxyType(self._config.train.planner_options)
                planner.state = state.parts.get(name, PartState({}, {})).as_dict()
                planner.round = state.round + 1
                planner.widths = list(self._config.submodel.widths or [])

    def plans(self, round_number: int, users: list[str], repeat: int = 0) -> list[TripPlan]:
        """Return the plans of trips that start now, in summing order."""
        plans = plan_trips(self._config, round_number, users, self._federation.population.sizes)
        return [self._decide(replace(plan, repeat=repeat) if repeat else plan) for plan in plans]

    def decided(self, plan: TripPlan, steps: int, deadline: float | None, width: float) -> TripPlan:
        """Return a plan with those decisions, and with what follows from them."""
        federation = self._federation
        cost = federation.submodels.costs[width] if federation.submodels else 1
        fault = federation.fault_of(plan.user)
        return replace(
            plan, steps_planned=steps, deadline=deadline, width=width, cost=cost, fault=fault
        )

    def record(self, trips: list[TripResult]) -> dict[str, PartState]:
        """Show the planners the trips that have ended, and return their states."""
        states = {}
        for name, planner in self._planners.items():
            with self._errors_of("fails in observe"):
                planner.observe(list(map(self._finished, trips)))
                states[name] = PartState.of(planner.state, {})
            states[name].check(f"The planner {self._name}")
        return states

    def _decide(self, plan: TripPlan) -> TripPlan:
        federation = self._federation
        if not (self._planners or federation.submodels):
            return self.decided(plan, plan.steps_planned, plan.deadline, 1)
        shard = federation.population.shard_of[plan.user]
        given, widest, width = self._config.submodel.width, shard.info.width or 1, 1.0
        own = federation.fleet.devices[plan.user].width if federation.fleet else 1
        if given == "auto":
            widest = min(widest, own)
        elif federation.submodels:
            width = given or own
        rng = plan.stream(self._config.seed, "planner")
        trip = PlannedTrip(
            plan.user, shard.name, plan.samples, plan.steps_planned, plan.deadline, width, rng
        )
        for hook in ("steps", "deadline", "width"):
            for name, planner in self._planners.items():
                with self._errors_of(f"fails in {hook}"):
                    value = getattr(planner, hook)(trip)
                    value = self._checked(hook, value, trip) if name == CUSTOM_NAME else value
                trip = replace(trip, **{hook: value})
        return self.decided(plan, trip.steps, trip.deadline, min(trip.width, widest))

    def _checked(self, hook: str, value: Any, trip: PlannedTrip) -> Any:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if hook == "steps":
            if is_number and isinstance(value, Integral) and 1 <= int(value) <= 10**9:
                return int(value)
            wanted = "a whole number from 1"
        elif hook == "deadline":
            if value is trip.deadline or (is_number and 0 < value <= 10**7):
                return value and float(value)
            if is_number and value == math.inf:
                return None
            wanted = "trip.deadline, a number of seconds above 0, or math.inf"
        else:
            if is_number and value in (trip.width, *(self._config.submodel.widths or [])):
                return float(value)
            wanted = "trip.width or one of submodel.widths"
        raise ValueError(f"it must return {wanted}, and gave {value!r:.40}")

    def _finished(self, trip: TripResult) -> FinishedTrip:
        plan, has_clock = trip.plan, self._federation.timing.now(0) is not None
        is_timed, has_loss = (
            has_clock and trip.status != "lost",
            trip.accepted and not plan.fixed_point,
        )
        return FinishedTrip(
            plan.user,
            self._federation.population.shard_of[plan.user].name,
            trip.status,
            plan.steps_planned,
            trip.steps,
            trip.seconds if is_timed else None,
            trip.transfer_seconds if is_timed else None,
            plan.deadline,
            plan.width,
            trip.report.loss if has_loss and trip.report else None,
        )

    def _errors_of(self, failure: str) -> AbstractContextManager[None]:
        return wrap_user_errors(f"The planner {self._name} {failure}", self._name, RunError)
