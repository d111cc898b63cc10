"""The interface of a timing, which decides users' steps and says how long things take."""

from abc import ABC, abstractmethod

from fedpace.common.config import Config
from fedpace.common.protocol.training import TrainResult
from fedpace.server.trips import TripPlan, TripResult


class Timing(ABC):
    """A source of steps and times. By default it has a clock on which only trips take time."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @abstractmethod
    def plan(self, plans: list[TripPlan]) -> list[TripResult]:
        """Return how trips that start together are expected to go. One that is not accepted is
        final, since it is never sent."""

    def observe(
        self, expected: TripResult, report: TrainResult, reply_seconds: float | None
    ) -> TripResult:
        """Return how a trip went, given the node's report and how long that took to come."""
        return expected

    def round_seconds(self, trips: list[TripResult]) -> float | None:
        """Return how long a synchronous round lasts. Devices work side by side, so that is the
        longest wait."""
        accepted, wanted = [t for t in trips if t.accepted], self._config.train.clients_per_round
        has_enough = self._config.fleet.over_selection and len(accepted) >= wanted
        return round(max(trip.wait for trip in (accepted if has_enough else trips)), 6)

    def now(self, clock: float) -> float | None:
        """Return `clock` as selectors may see it, which is None if the run keeps no time."""
        return clock

    def exchange_seconds(self, wall_seconds: float, sizes: dict[str, tuple[int, int]]) -> float:
        """Return what an exchange without training costs the clock, given how long it really took
        and each user's bytes down and up."""
        return 0

    def timeout(self, work_seconds: float | None = None) -> float:
        """Return how long to wait for a reply that is no trip. By default its work may take as
        long as a trip's."""
        return self._config.nodes.timeout
