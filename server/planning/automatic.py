"""The built-in planners, behind stragglers.deadline=auto and submodel.width=auto."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.config import Device
from fedpace.server.planning.base import FinishedTrip, PlannedTrip, Planner

# The deadline follows the trips of so many rounds, but no fewer and no more trips than these.
RECENT_ROUNDS, FEWEST_TRIPS, MOST_TRIPS = 5, 20, 500
# Slow users' data must count too. This share of the trips can take this share of their steps, or
# finish if partial work is dropped, unless that would stretch the deadline by more than this
# factor.
MOST_WORK, LEAST_STEPS_SHARE, LONGEST_STRETCH = 0.9, 1 / 8, 8
# Times vary, so a trip that just fitted before needs some room. The deadline's is the larger, or
# under both kinds of `auto` no device would get the full model.
DEADLINE_MARGIN, WIDTH_MARGIN = 1.2, 1.1


def step_seconds(trip: FinishedTrip) -> float:
    """Return how long one of a timed trip's steps took. If it was stopped, it was in the midst of
    another."""
    return (trip.seconds or 0) / (trip.steps_done + 0.5 * (trip.steps_done < trip.steps_planned))


class AutoDeadline(Planner):
    """Sets the deadline under which recent trips would have yielded the most accepted steps
    for each second of a round. The first round has none."""

    def __init__(self, keeps_partial: bool, costs: Mapping[float, float]) -> None:
        """With `costs`, widths follow the deadline. The best one then goes by the trips that could
        have finished on the full model, or narrower models and shorter deadlines would chase each
        other."""
        self._keeps_partial, self._costs = keeps_partial, costs

    @override
    def deadline(self, trip: PlannedTrip) -> float | None:
        return self.state.get("deadline")

    @override
    def observe(self, trips: list[FinishedTrip]) -> None:
        if not (timed := [trip for trip in trips if trip.seconds]):
            if "deadline" in self.state and any(trip.status == "late" for trip in trips):
                self._set(2 * self.state["deadline"])
            return
        rows = [
            (self.round, self._needed(trip), trip.steps_planned, trip.transfer_seconds or 0)
            for trip in timed
        ]
        recent = np.concatenate([self.state.get("recent", np.empty((0, 4))), rows])
        count = int(np.count_nonzero(recent[:, 0] > self.round - RECENT_ROUNDS))
        self.state["recent"] = recent = recent[-min(max(count, FEWEST_TRIPS), MOST_TRIPS) :]
        self._set(self._best(recent[:, 1], recent[:, 2], float(np.median(recent[:, 3]))))

    def _needed(self, trip: FinishedTrip) -> float:
        return step_seconds(trip) * trip.steps_planned / self._costs.get(trip.width, 1)

    def _best(self, needed: NDArray[np.float64], steps: NDArray[np.float64], link: float) -> float:
        """Return the deadline for trips that need those seconds for those steps."""
        deadlines = np.quantile(needed, np.linspace(0, 1, 51), method="higher")
        shares = np.minimum(deadlines[:, None] / needed, 1)
        accepted = (shares if self._keeps_partial and not self._costs else shares == 1) * steps
        rates = accepted.sum(axis=1) / (deadlines + link)
        best = deadlines[rates >= rates.max() * (1 - 1e-9)].max()
        least = needed * min(self._costs.values(), default=1)
        if self._keeps_partial:
            floor = np.quantile(least * np.maximum(LEAST_STEPS_SHARE, 1 / steps), MOST_WORK)
        else:
            # By steps, or the users with the most data would be dropped in every round.
            floor = np.quantile(least, MOST_WORK, weights=steps, method="inverted_cdf")
        return DEADLINE_MARGIN * float(np.clip(floor, best, LONGEST_STRETCH * best))

    def _set(self, seconds: float) -> None:
        self.state["deadline"] = min(float(f"{seconds:.4g}"), 1e7)


class AutoWidth(Planner):
    """Gives each trip the widest model whose steps fit into its deadline, or else the narrowest."""

    def __init__(
        self,
        widths: list[float],
        cost_of: Callable[[float], float],
        device_of: Callable[[str], Device] | None,
        nodes: list[str],
    ) -> None:
        """Without a fleet's devices, the nodes' speeds are measured."""
        self._widths, self._cost_of, self._device_of = widths, cache(cost_of), device_of
        self._numbers = {node: str(number) for number, node in enumerate(nodes)}

    @override
    def width(self, trip: PlannedTrip) -> float:
        if self._device_of:
            device = self._device_of(trip.user)
            seconds = math.exp(2 * device.jitter) / device.step_rate
        else:
            seconds = WIDTH_MARGIN * self.state.get(self._numbers[trip.node], 0)
        room = (trip.deadline or math.inf) * (1 + 1e-9)
        fitting = (w for w in self._widths if trip.steps * seconds * self._cost_of(w) <= room)
        return max(fitting, default=min(self._widths))

    @override
    def observe(self, trips: list[FinishedTrip]) -> None:
        by_node = defaultdict(list)
        for trip in (trip for trip in trips if trip.seconds and not self._device_of):
            by_node[self._numbers[trip.node]].append(trip)
        for node, timed in by_node.items():
            full_steps = [step_seconds(trip) / self._cost_of(trip.width) for trip in timed]
            now = fmean(full_steps, [1 + trip.steps_done for trip in timed])
            # A node that slows down is believed at once, and one that speeds up by degrees.
            self.state[node] = max(now, (now + self.state.get(node, now)) / 2)
