"""Rough estimates of how long trips and rounds take, from which the search takes its scales.

They leave out availability and shared hosts. No result rests on them, as every trial is simulated.
"""

import numpy as np
from numpy.typing import NDArray

from fedpace.advice.record import Profile
from fedpace.common.config import Config
from fedpace.common.seeding import stream

SAMPLED_TRIPS = 4096


def planned_steps(config: Config, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the steps of a whole trip for users with those numbers of samples."""
    train = config.train
    if train.steps:
        return np.full(len(sizes), train.steps)
    batches = -(-sizes // (sizes if train.batch_size == "full" else train.batch_size))
    return np.asarray(batches * (train.epochs or 1))


class FleetTimes:
    """A sample of trips, each of a random user on a random device of the config's fleet."""

    def __init__(self, config: Config, profile: Profile) -> None:
        devices, rng = config.fleet.members, stream(0, "advice")
        shares = np.array([device.share for device in devices])
        drawn = [
            devices[i] for i in rng.choice(len(shares), SAMPLED_TRIPS, p=shares / shares.sum())
        ]
        self._users, self._sizes = profile.users, rng.choice(profile.sizes, SAMPLED_TRIPS)
        self._rates = np.array([device.step_rate for device in drawn])
        self._links = np.array(
            [
                2 * device.latency
                + 8e-6 * profile.bytes_down / (device.down_mbps or np.inf)
                + 8e-6 * profile.bytes_up / (device.up_mbps or np.inf)
                for device in drawn
            ]
        )

    def training_seconds(self, config: Config) -> float:
        """Return how long the median trip trains, if no deadline stops it."""
        return float(np.median(self._training(config)))

    @property
    def step_seconds(self) -> float:
        """How long a step takes on the median device."""
        return float(np.median(1 / self._rates))

    def round_seconds(self, config: Config) -> float:
        """Return the mean time from one step of the server to the next."""
        training, train = self._training(config), config.train
        deadline = config.stragglers.deadline
        limit = np.median(training) if deadline == "auto" else deadline or np.inf
        trips = np.minimum(training, limit) + self._links
        if train.concurrency:
            return float(
                trips.mean() * train.clients_per_round / min(train.concurrency, self._users)
            )
        # The k-th fastest of n trips is expected at the quantile k / (n + 1).
        asked = min(config.cohort, self._users)
        return float(np.quantile(trips, min(train.clients_per_round, asked) / (asked + 1)))

    def trip_rate(self, config: Config) -> float:
        """Return how many trips start in a second."""
        return min(config.cohort, self._users) / self.round_seconds(config)

    def _training(self, config: Config) -> NDArray[np.float64]:
        steps = planned_steps(config, self._sizes) * config.algorithm.passes
        return np.asarray(steps / self._rates)
