"""What each privacy method guarantees: the noise that a run needs, and the epsilon that it spends.

A guarantee compares two neighbouring datasets, so each epsilon is stated with that relation.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.common.privacy import accounting
from fedpace.server.privacy import blt
from fedpace.server.state import ServerState
from fedpace.server.storage.run_record import REPLACE_USER, Calibration, PrivacyRecord, SiteNoise
from fedpace.server.trips import TripPlan, plan_trips

# Beyond this, a user's data may make an outcome 22,000 times as likely.
USELESS_EPSILON = 10
# Each site's noise is calibrated on its own, which takes about a second.
MOST_SITES = 100
SITE_STEPS = "site-steps"


class Guarantee(ABC):
    """One method's guarantee for one run. A resumed or replayed run gives the `known` calibration,
    so that a newer accountant cannot change its noise."""

    relation: ClassVar[str]
    """How two neighbouring datasets differ."""

    def __init__(self, config: Config, sizes: dict[str, int], known: Calibration | None) -> None:
        self._config, self._sizes, self._privacy = config, sizes, config.privacy
        self._rounds = max(1, config.rounds)
        self.cohort = min(config.train.clients_per_round, len(sizes))
        """The number by which a noisy sum is divided."""
        # At one over the members, publishing a random one would meet the guarantee.
        default = 10.0 ** -max(5, len(str(self._members() - 1)) + 1)
        self.delta = config.privacy.delta or (known and known.delta) or default
        self.calibration = self._extended(known) if known else self._calibrate()

    def spent(self, state: ServerState, redrawn: int = 0) -> PrivacyRecord:
        """Return what the run has spent, with any rounds that were drawn twice."""
        epsilon = self._spent(state, redrawn) if state.round else 0
        return PrivacyRecord(
            epsilon=epsilon if math.isfinite(epsilon) else None,
            delta=self.delta,
            relation=self.relation,
            sampling=self._sampling(),
            noise=self._privacy.noise or "secret",
        )

    def warnings(self, has_started: bool) -> Iterator[str]:
        """Yield why the run's epsilon will protect next to nothing. A delta that guarantees
        nothing is refused, unless the run has started and cannot change it."""
        members, unit = self._members(), self._privacy.unit
        if self.delta * members >= 1:
            cause = (
                f"privacy.delta = {self.delta:g} guarantees nothing among {members:,} {unit}s, "
                f"since it would allow publishing one {unit}'s data."
            )
            if not has_started:
                raise InputError(f"{cause} Leave it out, or set one far below {1 / members:.1g}.")
            yield cause
        if self._privacy.noise == "seeded" and self._privacy.noise_multiplier != 0:
            return
        if self._config.rounds and (epsilon := self._planned()) > USELESS_EPSILON:
            yield (
                f"Epsilon will be {epsilon:.3g}. One above {USELESS_EPSILON} protects next to "
                "nothing. Set a lower one as privacy.epsilon."
            )

    def _members(self) -> int:
        return len(self._sizes)

    def _extended(self, known: Calibration) -> Calibration:
        return known

    @abstractmethod
    def _calibrate(self) -> Calibration: ...

    @abstractmethod
    def _spent(self, state: ServerState, redrawn: int) -> float: ...

    @abstractmethod
    def _planned(self) -> float: ...

    @abstractmethod
    def _sampling(self) -> str: ...


class UserGuarantee(Guarantee):
    """A guarantee for all the data of one user, from noise that a trusted server adds."""

    @override
    def _calibrate(self) -> Calibration:
        found = self._without_noise()
        if not (target := self._privacy.epsilon):
            return found

        def with_noise(multiplier: float) -> Calibration:
            return found.model_copy(update={"noise_multiplier": multiplier})

        return with_noise(
            accounting.calibrate(lambda z: self._epsilon(with_noise(z), self._rounds), target)
        )

    @override
    def _spent(self, state: ServerState, redrawn: int) -> float:
        return self._after(state.round + redrawn)

    @override
    def _planned(self) -> float:
        return self._after(self._rounds)

    def _after(self, rounds: int) -> float:
        has_noise = self.calibration.noise_multiplier
        return self._epsilon(self.calibration, rounds) if has_noise else math.inf

    def _without_noise(self) -> Calibration:
        return Calibration(noise_multiplier=self._privacy.noise_multiplier or 0)

    @abstractmethod
    def _epsilon(self, noise: Calibration, rounds: int) -> float: ...


class PoissonCohorts(UserGuarantee):
    """DP-FedAvg, in which each user joins each round independently and in secret: McMahan et al.
    2018, arXiv:1710.06963."""

    relation = "adding or removing one user's data"

    @override
    def _epsilon(self, noise: Calibration, rounds: int) -> float:
        rate = self.cohort / len(self._sizes)
        return accounting.poisson_epsilon(noise.noise_multiplier, rate, rounds, self.delta)

    @override
    def _sampling(self) -> str:
        return f"Poisson, {self.cohort} of {len(self._sizes)} users a round on average"


class FixedCohorts(UserGuarantee):
    """The same with secret cohorts of one size."""

    relation = REPLACE_USER

    @override
    def _epsilon(self, noise: Calibration, rounds: int) -> float:
        sizes = len(self._sizes), self.cohort, rounds
        return accounting.fixed_size_epsilon(noise.noise_multiplier, *sizes, self.delta)

    @override
    def _sampling(self) -> str:
        return f"{self.cohort} of {len(self._sizes)} users a round, without replacement"


class SeparatedCohorts(UserGuarantee):
    """DP-FTRL with BLT noise, which holds for any cohorts that keep a user's trips apart."""

    relation = "replacing one user's updates with zeros"

    @override
    def _without_noise(self) -> Calibration:
        users, asked = len(self._sizes), min(self._config.cohort, len(self._sizes))
        if (separation := self._privacy.separation or users // asked) > users // asked:
            raise InputError(
                f"{users:,} users cannot fill cohorts of {asked} with privacy.separation = "
                f"{separation}. Set {users // asked} or less."
            )
        found = {"separation": separation, "buffers": blt.optimise(self._rounds, separation)}
        return super()._without_noise().model_copy(update=found)

    @override
    def _epsilon(self, noise: Calibration, rounds: int) -> float:
        assert noise.buffers and noise.separation
        clips = blt.sensitivity(noise.buffers, rounds, noise.separation)
        return accounting.gaussian_epsilon(noise.noise_multiplier / clips, self.delta)

    @override
    def _sampling(self) -> str:
        return f"none, with a user's trips at least {self.calibration.separation} rounds apart"


class SampleGuarantee(Guarantee):
    """A guarantee for each training sample, from DP-SGD at its site: Abadi et al. 2016,
    arXiv:1607.00133. A sample belongs to one site, so the run's epsilon is their largest."""

    relation = "adding or removing one training sample"

    @override
    def _members(self) -> int:
        return max(self._sizes.values())

    @override
    def _calibrate(self) -> Calibration:
        if len(self._sizes) > MOST_SITES:
            raise InputError(
                f"privacy.unit=sample takes up to {MOST_SITES} users, each a site, and the data "
                f"has {len(self._sizes):,}. Prepare it with a user for each site, or set "
                "privacy.unit=user."
            )
        return self._extended(Calibration())

    @override
    def _extended(self, known: Calibration) -> Calibration:
        """Add the sites that have joined since."""
        new = [user for user in self._sizes if user not in known.sites]
        added = {p.user: self._site_noise(p) for p in plan_trips(self._config, 1, new, self._sizes)}
        delta = None if self._privacy.delta else self.delta
        return Calibration(sites=known.sites | added, delta=delta)

    def _site_noise(self, plan: TripPlan) -> SiteNoise:
        rate = plan.batch_size / plan.samples
        if not (target := self._privacy.epsilon):
            return SiteNoise(noise_multiplier=self._privacy.noise_multiplier or 0, rate=rate)
        steps = plan.steps_planned * self._expected_trips()
        epsilon_of = partial(accounting.poisson_epsilon, rate=rate, steps=steps, delta=self.delta)
        multiplier = accounting.calibrate(epsilon_of, target)
        return SiteNoise(noise_multiplier=multiplier, rate=rate, step_limit=steps)

    def _expected_trips(self) -> int:
        return -(-self._rounds * min(self._config.cohort, len(self._sizes)) // len(self._sizes))

    @override
    def _spent(self, state: ServerState, redrawn: int) -> float:
        stored = state.parts.get(SITE_STEPS)
        counts: list[int] = stored.arrays["steps"].tolist() if stored else []
        return max(map(self._epsilon, self._sizes, counts), default=0)

    @override
    def _planned(self) -> float:
        plans, trips = (
            plan_trips(self._config, 1, list(self._sizes), self._sizes),
            self._expected_trips(),
        )
        return self._privacy.epsilon or max(
            self._epsilon(plan.user, plan.steps_planned * trips) for plan in plans
        )

    def _epsilon(self, user: str, steps: int) -> float:
        site = self.calibration.sites[user]
        if not (steps and site.noise_multiplier):
            return math.inf if steps else 0
        return accounting.poisson_epsilon(site.noise_multiplier, site.rate, steps, self.delta)

    @override
    def _sampling(self) -> str:
        return "Poisson batches at each site"


def guarantee_for(
    config: Config, sizes: dict[str, int], known: Calibration | None = None
) -> Guarantee | None:
    """Return the config's guarantee for users of those sizes, or None without privacy."""
    privacy = config.privacy
    if not (privacy.method and sizes):
        return None
    kinds: dict[str, type[Guarantee]] = {
        "gaussian": PoissonCohorts if privacy.sampling == "poisson" else FixedCohorts,
        "blt": SeparatedCohorts,
        "dp-sgd": SampleGuarantee,
    }
    return kinds[privacy.method](config, sizes, known)
