"""The server's side of DP-SGD: each site's terms, and the steps that it is known to have spent."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from fedpace.common.parts import Need
from fedpace.common.protocol.training import DpSgd
from fedpace.server.aggregation.base import Aggregator, Wrapper
from fedpace.server.ledger import LedgerBuilder
from fedpace.server.privacy.guarantees import SITE_STEPS, Guarantee
from fedpace.server.rounds.round import Round
from fedpace.server.state import PartState
from fedpace.server.trips import Failure, TripResult

BUDGET_SPENT = Failure("dropped", "its privacy budget is spent")


class SiteBudgets(Wrapper):
    """Asks each site for DP-SGD, and for no more steps than its budget has left. A real site's own
    account has the last word, since it also knows of steps that a crashed server has forgotten."""

    withholds: ClassVar = {Need.INDIVIDUAL_LOSSES: "a site sends no loss, which has no noise"}

    def __init__(self, inner: Aggregator, guarantee: Guarantee, round_: Round) -> None:
        super().__init__(inner)
        self._guarantee, self._privacy = guarantee, round_.config.privacy
        users, stored = round_.federation.population.trainable, round_.state.parts.get(SITE_STEPS)
        counts = stored.arrays["steps"].tolist() if stored else [0] * len(users)
        self._steps: dict[str, int] = dict(zip(users, counts, strict=True))

    @override
    def admit(self, trip: TripResult) -> TripResult:
        plan, privacy = trip.plan, self._privacy
        site, spent = self._guarantee.calibration.sites[plan.user], self._steps[plan.user]
        left = plan.steps_planned if site.step_limit is None else site.step_limit - spent
        if left < (1 if plan.keeps_partial else plan.steps_planned):
            return trip.failed(BUDGET_SPENT)
        terms = DpSgd(
            clip=float(privacy.clip or 0),
            noise_multiplier=site.noise_multiplier,
            is_secret=privacy.noise == "secret",
            epsilon=privacy.epsilon,
            delta=self._guarantee.delta,
            step_limit=site.step_limit,
            steps_before=spent,
        )
        steps = min(trip.steps, left)
        return self._inner.admit(replace(trip, plan=replace(plan, dp_sgd=terms), steps=steps))

    @override
    def end(self, ledger: LedgerBuilder, clock: float) -> float:
        for trip in ledger.trips:
            user, reported = trip.plan.user, trip.report.steps_spent if trip.report else 0
            self._steps[user] = max(self._steps[user] + trip.steps, reported)
            if trip.failure == BUDGET_SPENT:
                ledger.warnings.append(
                    f"The site {user} has spent its privacy budget, and trains no more."
                )
        seconds = self._inner.end(ledger, clock)
        ledger.totals["train_loss"] = None
        return seconds

    @override
    def snapshot(self) -> dict[str, PartState]:
        return {SITE_STEPS: PartState({"steps": np.array(list(self._steps.values()))}, {})}
