"""Buffered linear Toeplitz (BLT) noise: McMahan, Xu and Zhang 2024, arXiv:2408.08868.

The run releases C x + z, where x has the rounds' sums and C is a lower triangular Toeplitz matrix.
Each round's sum therefore gets its row of the inverse of C times z as its noise.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from fedpace.server.storage.run_record import Buffers

Array = NDArray[np.float64]


def coefficients(buffers: Buffers, rounds: int) -> Array:
    """Return the first column of C."""
    powers = np.power.outer(buffers.decays, np.arange(rounds - 1))
    return np.asarray(np.r_[1, np.dot(buffers.scales, powers)])


def sensitivity(buffers: Buffers, rounds: int, separation: int) -> float:
    """Return how many clips one user can move C x by. As no coefficient exceeds the one before it,
    the worst is to take part as early and as often as the separation allows."""
    column = coefficients(buffers, rounds)
    assert (np.diff(column) <= 0).all() and column[-1] >= 0
    width = min(separation, rounds)
    turns = np.r_[column, np.zeros(-rounds % width)].reshape(-1, width)
    return float(np.linalg.norm(turns.cumsum(axis=0).ravel()[:rounds]))


def correlate(buffers: Buffers, memory: Array, fresh: Array) -> tuple[Array, Array]:
    """Return a round's noise and the next memory, which has a row for each buffer."""
    noise = fresh - sum(scale * row for scale, row in zip(buffers.scales, memory, strict=True))
    return noise, np.array(buffers.decays)[:, None] * memory + noise


def noise_in_total(buffers: Buffers, rounds: int) -> float:
    """Return the standard deviation of the sum of all rounds' noise, for fresh draws of 1."""
    from scipy.signal import lfilter

    # C is a ratio of polynomials, so its inverse is a short filter.
    below = np.poly(buffers.decays)
    above = below.copy()
    for index, scale in enumerate(buffers.scales):
        above[1:] += scale * np.poly(np.delete(buffers.decays, index))
    return float(np.linalg.norm(lfilter(below, above, np.ones(rounds))))


@cache
def optimise(rounds: int, separation: int) -> Buffers:
    """Return two buffers that leave little noise in the last model, at any given epsilon."""
    from scipy.optimize import minimize
    from scipy.special import expit, softmax

    def buffers_at(point: Array) -> Buffers:
        # The scales sum to less than 1, so the coefficients fall.
        scales = 0.999 * softmax([*point[2:], 0])[:2]
        return Buffers(decays=tuple(expit(point[:2])), scales=tuple(scales))

    def error(point: Array) -> float:
        buffers = buffers_at(point)
        return sensitivity(buffers, rounds, separation) * noise_in_total(buffers, rounds)

    start, bounds = [np.log(separation + 1), 0, -1, -1], [(-10, 10)] * 4
    best = buffers_at(minimize(error, start, method="L-BFGS-B", bounds=bounds).x)
    # Rounded, so that the low bits of the search do not reach the model.
    return Buffers(
        decays=tuple(1 - float(f"{1 - decay:.2g}") for decay in best.decays),
        scales=tuple(np.floor(1000 * scale) / 1000 for scale in best.scales),
    )
