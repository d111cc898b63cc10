"""Whether differential privacy would hold, given the nodes' data, and with how much noise."""

import math
from collections.abc import Iterator

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.server import accounting
from fedpace.server.population import Population

# Beyond this, a user's data may make an outcome 22,000 times as likely.
USELESS_EPSILON = 10
_WITHOUT_STATISTICS = {
    "vocabulary": "--vocabulary hashed",
    "scaling": "--scale none",
    "filling of gaps": "--missing drop",
}


def check(config: Config, population: Population, began_unchecked: bool = False) -> list[str]:
    """Gives warnings. A run that began before a leak was known goes on, with one."""
    if not config.privacy.clip:
        return []
    leaks = list(_leaks(config, population))
    if leaks and not began_unchecked:
        raise InputError(f"The privacy guarantee would not hold: {leaks[0]}")
    return [f"This run's epsilon is unproven: {leak}" for leak in leaks]


def check_delta(config: Config, users: int, has_begun: bool = False) -> list[str]:
    """Gives warnings. A run that has begun cannot change its delta, and goes on with one."""
    if (config.privacy.delta or 0) * users < 1:
        return []
    cause = (
        f"privacy.delta = {config.privacy.delta:g} guarantees nothing among {users:,} users, since "
        "it would allow publishing one user's data."
    )
    if not has_begun:
        raise InputError(f"{cause} Leave it out, or set one far below {1 / users:.1g}.")
    return [cause]


def with_noise(config: Config, users: int, known: float | None = None) -> Config:
    """With the multiplier that its epsilon asks for, if it gives one."""
    if not (config.privacy.epsilon and users):
        return config
    noise = known or accounting.noise_for(config, users)
    return config.with_values(privacy={"noise_multiplier": noise})


def forecast(config: Config, users: int) -> Iterator[str]:
    spent = accounting.spent(config, users, config.rounds) if users else None
    if not spent or (spent.noise == "seeded" and spent.epsilon_if_secret is not None):
        return
    if (epsilon := math.inf if spent.epsilon is None else spent.epsilon) > USELESS_EPSILON:
        yield (
            f"Epsilon will be {epsilon:.3g}. One above {USELESS_EPSILON} protects next to nothing. "
            "Set a lower one as privacy.epsilon."
        )


def _leaks(config: Config, population: Population) -> Iterator[str]:
    if any(slot.survey.keeps_statistics for slot in population.slots):
        yield (
            "the model keeps statistics of the data, as BatchNorm does, which get no noise. Use "
            "GroupNormalization instead."
        )
    if any(device.classes for device in config.fleet.members):
        yield "a device that is tied to classes goes to a user by how all the others' data lie."
    for slot in population.slots:
        found = slot.hello.provenance
        for name in found.statistics:
            own = _WITHOUT_STATISTICS.get(name, "no statistics")
            yield (
                f"the data's {name} was worked out from its users without noise. Prepare it with "
                f"{own}, or with --like and the schema of public data."
            )
        if found.conventions and not config.privacy.public_schema:
            yield (
                f"no noise covers the data's {' and '.join(found.conventions)}. If that was known "
                "without looking at these users, say so with privacy.public_schema=true."
            )
