"""What a run's noise buys: its epsilon, or the noise for an epsilon."""

import math
from functools import cache

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.server.storage.run_record import PrivacyRecord

LEAST_NOISE, MOST_NOISE = 1e-2, 1e6


def delta_for(config: Config, users: int) -> float:
    """By default a power of ten that is at most a tenth of one over the users. At one over the
    users, publishing a random user's data would meet the guarantee."""
    return config.privacy.delta or float(f"1e-{max(5, len(str(users - 1)) + 1)}")


def spent(config: Config, users: int, rounds: int) -> PrivacyRecord | None:
    """The config's noise multiplier must be known."""
    privacy, cohort = config.privacy, min(config.train.clients_per_round, users)
    if privacy.clip is None:
        return None
    epsilon, delta = math.inf if rounds else 0.0, delta_for(config, users)
    if privacy.noise_multiplier and rounds:
        epsilon = _epsilon(privacy.noise_multiplier, delta, users, cohort, rounds)
    return PrivacyRecord(
        epsilon=epsilon if math.isfinite(epsilon) else None,
        delta=delta,
        sampling=f"{cohort} of {users} users a round, without replacement",
        noise=privacy.noise or "secret",
    )


def noise_for(config: Config, users: int) -> float:
    """A multiplier with which all the rounds spend just under the config's epsilon."""
    privacy, cohort = config.privacy, min(config.train.clients_per_round, users)
    assert privacy.epsilon
    return _noise_for(
        privacy.epsilon, delta_for(config, users), users, cohort, max(1, config.rounds)
    )


@cache
def _noise_for(epsilon: float, delta: float, users: int, cohort: int, rounds: int) -> float:
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        found = _epsilon(math.exp(log_noise), delta, users, cohort, rounds)
        return math.log(max(found, 1e-9) / epsilon)

    ends = math.log(LEAST_NOISE), math.log(MOST_NOISE)
    if excess(ends[1]) > 0:
        raise InputError(f"No noise gives privacy.epsilon = {epsilon:g} over {rounds} rounds.")
    if excess(ends[0]) <= 0:
        return LEAST_NOISE
    # Rounded, so that the low bits of the search do not reach the model.
    noise = float(f"{math.exp(brentq(excess, *ends, xtol=2e-3)):.3g}")
    while _epsilon(noise, delta, users, cohort, rounds) > epsilon:
        noise = float(f"{noise * 1.0051:.3g}")
    return noise


@cache  # It takes a second or so, and a study asks again for each seed.
def _epsilon(multiplier: float, delta: float, users: int, cohort: int, rounds: int) -> float:
    import dp_accounting as dp

    # Cohorts have a fixed size, so neighbouring datasets differ by replacing a user. That moves
    # the sum by up to twice the clip.
    gaussian, bounds = dp.GaussianDpEvent(multiplier / 2), []
    # Sampling never costs privacy, but its bound is the looser one where nearly all are drawn.
    for event in (dp.SampledWithoutReplacementDpEvent(users, cohort, gaussian), gaussian):
        accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
        bounds.append(float(accountant.compose(event, rounds).get_epsilon(delta)))
    return min(bounds)
