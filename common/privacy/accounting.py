"""Epsilons of repeated Gaussian releases, and the noise for an epsilon. A multiplier is the noise's
standard deviation divided by the clip."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from fedpace.common.errors import InputError

LEAST_NOISE, MOST_NOISE = 1e-2, 1e6
# Beyond this the bound from RDP will do, and a distribution of losses would fill the memory.
_LARGEST_FOR_PLD = 100
# Whole orders of RDP have a closed form, with as many terms as the order. Their epsilon falls and
# then rises, so a group is needed only if the last order of the one before was the best.
_ORDERS = [*range(2, 17)], [*range(17, 33)], [64, 128], [256, 1024]


@cache
def gaussian_epsilon(multiplier: float, delta: float) -> float:
    """Return the exact epsilon of one release whose sensitivity is one clip."""
    import dp_accounting as dp

    with np.errstate(divide="ignore"):
        return float(dp.get_epsilon_gaussian(multiplier, delta))


@cache
def poisson_epsilon(multiplier: float, rate: float, steps: int, delta: float) -> float:
    """Return the epsilon of releases on Poisson samples, for adding or removing one member."""
    import dp_accounting as dp

    unsampled = gaussian_epsilon(multiplier / math.sqrt(steps), delta)
    if rate >= 1:
        return unsampled
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    rough = unsampled
    for orders in _ORDERS:
        accountant = dp.rdp.RdpAccountant(orders).compose(step, steps)
        epsilon, best = accountant.get_epsilon_and_optimal_order(delta)
        rough = min(rough, epsilon)
        if best != orders[-1]:
            break
    if not 0 < rough < _LARGEST_FOR_PLD:
        return float(rough)
    # Any grid gives an upper bound. This one's rounding is small against the composed losses.
    accountant = dp.pld.PLDAccountant(value_discretization_interval=rough / (100 * steps**0.5))
    return float(min(rough, accountant.compose(step, steps).get_epsilon(delta)))


@cache
def fixed_size_epsilon(
    multiplier: float, users: int, cohort: int, rounds: int, delta: float
) -> float:
    """Return the epsilon of releases on cohorts of one size, for replacing one user. The PLD
    accountant has no such sampling."""
    import dp_accounting as dp

    # Replacing a user moves the sum by up to twice the clip.
    step = dp.SampledWithoutReplacementDpEvent(users, cohort, dp.GaussianDpEvent(multiplier / 2))
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    sampled = accountant.compose(step, rounds).get_epsilon(delta)
    # Sampling never costs privacy, but its bound is the looser one where most users are drawn.
    return float(min(sampled, gaussian_epsilon(multiplier / 2 / math.sqrt(rounds), delta)))


def calibrate(epsilon_of: Callable[[float], float], target: float) -> float:
    """Return the least multiplier of three digits that spends at most the target. It is rounded so
    that the low bits of the search do not reach the model."""
    from scipy.optimize import brentq

    # From above, since a small multiplier's epsilon is the slow one to compute.
    high = 10.0
    while epsilon_of(high) > target:
        if (high := high * 10) > MOST_NOISE:
            raise InputError(f"No noise gives privacy.epsilon = {target:g} in this run. Raise it.")
    while epsilon_of(low := high / 3) <= target:
        if (high := low) < LEAST_NOISE:
            return LEAST_NOISE

    def excess(log: float) -> float:
        return math.log(max(epsilon_of(math.exp(log)), 1e-9) / target)

    found = math.exp(brentq(excess, math.log(low), math.log(high), xtol=2e-4))
    digit = 10.0 ** (math.floor(math.log10(found)) - 2)
    multiplier = float(f"{found:.3g}")
    while epsilon_of(multiplier) > target:
        multiplier = float(f"{multiplier + digit:.4g}")
    return multiplier
