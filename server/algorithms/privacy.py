"""User-level differential privacy with a trusted server: McMahan et al. 2018, arXiv:1710.06963."""

import math
import os
from functools import cache

import numpy as np

from common.config import Config
from common.model.weights import Vector
from common.seeding import stream
from server.algorithms.part import AlgorithmPart, Work
from server.storage.run_record import PrivacyRecord


class ClipAndNoise(AlgorithmPart):
    def contribution(self, work: Work, change: Vector) -> Vector:
        change, clip = change.astype(np.float64), self.config.privacy.clip or math.inf
        return change * (clip / max(clip, math.sqrt(np.square(change).sum())))

    def step(self, change: Vector) -> Vector:
        privacy = self.config.privacy
        if privacy.noise == "secret":
            noise = _secret_normals(change.size)
        else:
            noise = stream(self.config.seed, "noise", self.round).standard_normal(change.size)
        spread = (privacy.noise_multiplier or 0.0) * (privacy.clip or 0.0)
        # Over the whole cohort: dividing by those who replied would tell how many did.
        cohort = min(self.config.train.clients_per_round, len(self.sizes))
        return (change * len(self.kept) + spread * noise) / cohort


def spent(config: Config, users: int, rounds: int) -> PrivacyRecord | None:
    privacy, cohort = config.privacy, min(config.train.clients_per_round, users)
    if privacy.clip is None:
        return None
    epsilon = math.inf if rounds else 0.0
    if privacy.noise_multiplier and rounds:
        epsilon = _epsilon(privacy.noise_multiplier, privacy.delta, users, cohort, rounds)
    return PrivacyRecord(
        epsilon=epsilon if math.isfinite(epsilon) else None,
        delta=privacy.delta,
        sampling=f"{cohort} of {users} users a round, without replacement",
        noise=privacy.noise,
    )


@cache  # It takes a second or so, and a study asks again for each seed.
def _epsilon(multiplier: float, delta: float, users: int, cohort: int, rounds: int) -> float:
    import dp_accounting as dp

    # Cohorts have a fixed size, so neighbouring datasets differ by replacing a user. That moves
    # the sum by up to twice the clip.
    gaussian = dp.GaussianDpEvent(multiplier / 2)
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    accountant.compose(dp.SampledWithoutReplacementDpEvent(users, cohort, gaussian), rounds)
    return float(accountant.get_epsilon(delta))


def _secret_normals(size: int) -> Vector:
    """From the system's randomness, since a seeded generator's state can be worked out."""
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * size), np.uint64) >> 12
    return np.asarray(ndtri((bits + 0.5) / 2**52))
