"""Differential privacy: whether its guarantee holds, its epsilon, and the noise for an epsilon."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.server.population import Population
from fedpace.server.selection.base import PoolSelector, Selector
from fedpace.server.storage.run_record import PrivacyRecord

LEAST_NOISE, MOST_NOISE = 1e-2, 1e6
# Beyond this, a user's data may make an outcome 22,000 times as likely.
USELESS_EPSILON = 10
_WITHOUT_STATISTICS = {
    "vocabulary": "--vocabulary hashed",
    "scaling": "--scale none",
    "filling of gaps": "--missing drop",
}
_NOISES: dict[object, float] = {}


def check(config: Config, population: Population, is_unverified: bool = False) -> list[str]:
    """Refuse data or a model that would void the guarantee. A run that started before these
    checks existed goes on, with the returned warnings."""
    leaks = list(_leaks(config, population)) if config.privacy.clip else []
    if leaks and not is_unverified:
        raise InputError(f"The privacy guarantee would not hold: {leaks[0]}")
    return [f"This run's epsilon is unproven: {leak}" for leak in leaks]


def check_delta(config: Config, users: int, has_started: bool = False) -> list[str]:
    """Refuse a delta that guarantees nothing. A run that has started cannot change it, and goes on
    with the returned warning."""
    if (config.privacy.delta or 0) * users < 1:
        return []
    cause = (
        f"privacy.delta = {config.privacy.delta:g} guarantees nothing among {users:,} users, since "
        "it would allow publishing one user's data."
    )
    if not has_started:
        raise InputError(f"{cause} Leave it out, or set one far below {1 / users:.1g}.")
    return [cause]


def with_noise(
    config: Config, selector: Selector, users: int, known: float | None = None
) -> Config:
    """Return the config with the noise multiplier that its epsilon asks for, if it gives one."""
    if not (config.privacy.epsilon and users):
        return config
    return config.with_values(
        privacy={"noise_multiplier": known or _noise(config, selector, users)}
    )


def spent(config: Config, selector: Selector, users: int, rounds: int) -> PrivacyRecord | None:
    """Return what so many rounds spend, or None without privacy. The noise must be known."""
    privacy, cohort = config.privacy, min(config.train.clients_per_round, users)
    if privacy.clip is None:
        return None
    epsilon, delta = math.inf if rounds else 0.0, _delta(config, users)
    if privacy.noise_multiplier and rounds:
        events = _events(selector, privacy.noise_multiplier, users, cohort, rounds)
        epsilon = min(_epsilon(event, delta) for event in events)
    return PrivacyRecord(
        epsilon=epsilon if math.isfinite(epsilon) else None,
        delta=delta,
        sampling=f"{cohort} of {users} users a round, without replacement",
        noise=privacy.noise or "secret",
    )


def forecast(config: Config, selector: Selector, users: int) -> Iterator[str]:
    """Yield a warning if the run's epsilon will protect next to nothing."""
    record = spent(config, selector, users, config.rounds) if users else None
    if not record or (record.noise == "seeded" and record.epsilon_if_secret is not None):
        return
    if (epsilon := math.inf if record.epsilon is None else record.epsilon) > USELESS_EPSILON:
        yield (
            f"Epsilon will be {epsilon:.3g}. One above {USELESS_EPSILON} protects next to nothing. "
            "Set a lower one as privacy.epsilon."
        )


def _delta(config: Config, users: int) -> float:
    """Return the given delta, or a power of ten that is at most a tenth of one over the users. At
    one over the users, publishing a random user's data would meet the guarantee."""
    return config.privacy.delta or float(f"1e-{max(5, len(str(users - 1)) + 1)}")


def _events(selector: Selector, noise: float, users: int, cohort: int, rounds: int) -> list[Any]:
    """Return the run's event without and with the selector's sampling. Sampling never costs
    privacy, but its bound is the looser one where nearly all users are drawn."""
    import dp_accounting as dp

    # Cohorts have a fixed size, so neighbouring datasets differ by replacing a user. That moves
    # the sum by up to twice the clip.
    gaussian = dp.GaussianDpEvent(noise / 2)
    sampled = (
        selector.dp_event(gaussian, users, cohort)
        if isinstance(selector, PoolSelector)
        else gaussian
    )
    return [dp.SelfComposedDpEvent(event, rounds) for event in (gaussian, sampled)]


def _accountant() -> Any:
    import dp_accounting as dp

    return dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)


@cache  # It takes a second or so, and a study asks again for each seed.
def _epsilon(event: Any, delta: float) -> float:
    return float(_accountant().compose(event).get_epsilon(delta))


def _noise(config: Config, selector: Selector, users: int) -> float:
    """Return a multiplier with which all the rounds spend just under the config's epsilon."""
    import dp_accounting as dp

    target, delta, rounds = (
        config.privacy.epsilon or 0,
        _delta(config, users),
        max(1, config.rounds),
    )
    cohort = min(config.train.clients_per_round, users)

    def events(noise: float) -> list[Any]:
        return _events(selector, noise, users, cohort, rounds)

    def calibrated(index: int, most: float) -> float:
        if _epsilon(events(most)[index], delta) > target:
            return most
        if _epsilon(events(LEAST_NOISE)[index], delta) <= target:
            return LEAST_NOISE
        bracket = dp.ExplicitBracketInterval(math.log(LEAST_NOISE), math.log(most))
        return math.exp(
            dp.calibrate_dp_mechanism(
                _accountant,
                lambda log: events(math.exp(log))[index],
                target,
                delta,
                bracket,
                tol=2e-3,
            )
        )

    if (key := (events(1)[1], target, delta)) not in _NOISES:
        # The bound without sampling is quick, and narrows the search for the other.
        if (noise := calibrated(1, calibrated(0, MOST_NOISE))) == MOST_NOISE:
            raise InputError(
                f"No noise gives privacy.epsilon = {target:g} over {rounds} rounds. Raise it."
            )
        # Rounded, so that the low bits of the search do not reach the model.
        noise = float(f"{noise:.3g}")
        while min(_epsilon(event, delta) for event in events(noise)) > target:
            noise = float(f"{noise * 1.0051:.3g}")
        _NOISES[key] = noise
    return _NOISES[key]


def _leaks(config: Config, population: Population) -> Iterator[str]:
    if any(shard.setup.keeps_statistics for shard in population.shards):
        yield (
            "the model keeps statistics of the data, as BatchNorm does, which get no noise. Use "
            "GroupNormalization instead."
        )
    if any(device.classes for device in config.fleet.members):
        yield (
            "a device that is tied to classes is assigned by all users' labels. Remove `classes` "
            "from the fleet."
        )
    for shard in population.shards:
        found = shard.info.provenance
        for name in found.statistics:
            remedy = _WITHOUT_STATISTICS.get(name, "no statistics")
            yield (
                f"the data's {name} was worked out from its users without noise. Prepare it with "
                f"{remedy}, or with --like and the schema of public data."
            )
        if found.conventions and not config.privacy.public_schema:
            yield (
                f"no noise covers the data's {' and '.join(found.conventions)}. If that was known "
                "without looking at these users, say so with privacy.public_schema=true."
            )
