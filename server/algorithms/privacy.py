"""User-level differential privacy with a trusted server: McMahan et al. 2018, arXiv:1710.06963."""

import math
import os

import numpy as np

from fedpace.common.model.weights import Vector
from fedpace.common.seeding import stream
from fedpace.server.algorithms.base import AlgorithmPart, Work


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


def _secret_normals(size: int) -> Vector:
    """From the system's randomness, since a seeded generator's state can be worked out."""
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * size), np.uint64) >> 12
    return np.asarray(ndtri((bits + 0.5) / 2**52))
