"""Secure aggregation, in which the server can read only the sum of users' updates."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from fedpace.common.errors import FinalError
from fedpace.common.model.weights import Weights
from fedpace.common.parts import Need
from fedpace.common.protocol.secure import FixedPoint
from fedpace.common.protocol.training import weight_of
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import SeededMask, apply_masks
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.codecs import Codec
from fedpace.server.aggregation.secure_graph import Graph
from fedpace.server.aggregation.secure_protocol import Session, SkipError
from fedpace.server.algorithms.base import Work
from fedpace.server.algorithms.pipeline import AlgorithmPipeline
from fedpace.server.federation import Federation
from fedpace.server.ledger import LedgerBuilder
from fedpace.server.trips import Failure, TripPlan, TripResult, Update

RANGE = 16.0
# Rounding is harmless while it is below these shares of the delta or of the weights.
OF_DELTA, OF_WEIGHTS = 1e-3, 1e-5
WITHOUT_KEYS = Failure("lost", "its keys were not shared")


class FixedPointSum(Aggregator):
    """Sums updates as integers. The sum is exact, so it is the same whatever the masks were."""

    needs = frozenset({Need.SYNCHRONOUS_ROUNDS})
    withholds: ClassVar = dict.fromkeys(
        [Need.INDIVIDUAL_UPDATES, Need.INDIVIDUAL_LOSSES],
        "the server sees only the sum",
    )

    def __init__(
        self,
        federation: Federation,
        round_number: int,
        codec: Codec,
        pipeline: AlgorithmPipeline,
        clip: float | None,
    ) -> None:
        self._federation, self._round, self._clip = federation, round_number, clip
        self._codec, self._pipeline = codec, pipeline
        self._total = np.zeros(codec.bytes_up // 4, np.uint32)
        self._summed: list[Work] = []
        self._mean: Weights = []
        self.votes = 0.0

    @override
    def begin(self, plans: list[TripPlan]) -> float:
        config, shard_of = self._federation.config, self._federation.population.shard_of
        # A simulated node only stands for its users' devices.
        shards = {plan.user: shard_of[plan.user] for plan in plans}
        devices = {user: shard if shard.info.is_device else user for user, shard in shards.items()}
        self._graph = Graph(config, self._round, devices)

        def encoding(weighting: str, **rest: Any) -> FixedPoint:
            total = sum(
                weight_of(weighting, p.steps_planned, p.samples, p.batch_size) for p in plans
            )
            limit = self._clip or config.privacy.range or RANGE
            sizes = {"total_weight": total, "users": len(plans), "range": limit, "clip": self._clip}
            return FixedPoint.model_validate({"weighting": weighting} | sizes | rest)

        weighting, has_variates = config.algorithm.weighting, config.algorithm.correction != "none"
        by_user = "uniform" if weighting == "uniform" else "samples"
        self._encoding = encoding(
            weighting,
            votes=config.privacy.clip == "auto",
            per_step=config.algorithm.normalize,
            variates=encoding(by_user) if has_variates else None,
        )
        return 0

    @override
    def admit(self, trip: TripResult) -> TripResult:
        return replace(trip, plan=replace(trip.plan, fixed_point=self._encoding))

    @override
    def add(self, update: Update) -> None:
        self._total += update.on_host[0]
        self._summed.append(update.work)

    @override
    def end(self, ledger: LedgerBuilder, clock: float) -> float:
        try:
            if len(ledger.trips) < self._graph.threshold:
                raise SkipError(f"fewer than {self._graph.threshold} users were selected")
            if 0 < len(self._summed) < self._graph.threshold:
                raise SkipError(f"fewer than {self._graph.threshold} users' work came")
            if self._summed:
                ledger.totals["train_loss"] = self._decode(self._masks(ledger.trips, clock))
        except SkipError as reason:
            ledger.reject_all(str(reason))
            ledger.warnings.append(f"Secure aggregation skipped a round: {reason}.")
        seconds, ledger.totals["key_bytes"] = self._costs()
        ledger.totals["secure_seconds"], graph = seconds, self._graph
        ledger.totals |= {
            "secure_neighbours": graph.neighbours,
            "secure_threshold": graph.threshold,
        }
        if graph.threshold < graph.safe_threshold:
            ledger.warnings.append(
                "privacy.threshold is so low that the users of one node, or privacy.colluders of a "
                "cohort, could help the server to unmask an update."
            )
        return seconds or 0

    @override
    def result(self) -> Weights:
        return self._mean

    @abstractmethod
    def _masks(self, trips: list[TripResult], clock: float) -> list[SeededMask]:
        """Return the masks that are left in the sum."""

    @abstractmethod
    def _costs(self) -> tuple[float | None, int]:
        """Return the protocol's fleet seconds, if there is a clock, and its bytes."""

    def _decode(self, masks: list[SeededMask]) -> float | None:
        """Turn the sum into the mean, and return the users' mean loss."""
        apply_masks(self._total, masks)
        weight, count = sum(work.weight for work in self._summed), len(self._summed)
        size = sum(array.size for array in self._codec.shared) + fixed_point.EXTRAS
        delta, loss, excess = fixed_point.decode(self._encoding, self._total[:size], weight)
        if variates := self._encoding.variates:
            total = sum(weight_of(variates.weighting, 0, work.samples, 1) for work in self._summed)
            mean = fixed_point.decode(variates, self._total[size:], total)
            self._pipeline.set_mean_step(mean.change)
            excess = max(excess, mean.excess)
        if self._encoding.clip:
            # Below the threshold there is no sum. If it came in whole at the threshold, one user
            # could move it by more than the two clips that the noise covers.
            is_sampled = self._federation.config.privacy.method == "gaussian"
            ramp = min(count, 2 * (count - self._graph.threshold + 1)) / count if is_sampled else 1
            delta *= ramp
            self.votes = ramp * (count / 2 - excess)
        else:
            self._check_range(float(np.abs(delta).max()), excess, weight)
        shared, trainable = self._codec.shared, self._federation.population.view.trainable
        parts = np.split(delta, np.cumsum([array.size for array in shared])[:-1])
        deltas = [part.reshape(array.shape) for part, array in zip(parts, shared, strict=True)]
        vector = np.concatenate([deltas[position].ravel() for position in trainable.positions])
        pairs = zip(self._codec.others, trainable.others(deltas), strict=True)
        self._mean = [vector, *(np.asarray(old + moved) for old, moved in pairs)]
        mean_loss = math.nan if loss is None else loss
        self._pipeline.accepted.extend(replace(work, loss=mean_loss) for work in self._summed)
        return loss

    def _check_range(self, largest: float, excess: int, weight: int) -> None:
        limit, error = self._encoding.range, fixed_point.rounding_error(self._encoding, weight)
        if excess:
            raise FinalError(
                f"A user's delta passed privacy.range = {limit:g}, so the secure sum would be "
                f"wrong. Start a new run with privacy.range={4 * limit * excess:g}. Such large "
                "deltas can also mean data that is not scaled, or too high a train.lr."
            )
        sizes = (np.abs(array).max(initial=0) for array in self._codec.shared)
        if error > OF_DELTA * largest and error > OF_WEIGHTS * max(sizes):
            raise FinalError(
                f"privacy.range = {limit:g} is so wide that rounding would spoil the secure "
                f"sum. Start a new run with privacy.range={limit / 1000:g} or less."
            )


class SecureAggregator(FixedPointSum):
    """The masked sum, with an exchange of keys before the training and of shares after it."""

    @override
    def begin(self, plans: list[TripPlan]) -> float:
        super().begin(plans)
        self._session = Session(self._federation, self._graph)
        self._session.share_keys()
        return self._session.seconds

    @override
    def admit(self, trip: TripResult) -> TripResult:
        if (masks := self._session.masks(trip.plan.user)) is None:
            return trip if trip.failure else trip.failed(WITHOUT_KEYS)
        return super().admit(replace(trip, plan=replace(trip.plan, masks=masks)))

    @override
    def _masks(self, trips: list[TripResult], clock: float) -> list[SeededMask]:
        trace = self._federation.fleet and self._federation.fleet.trace
        # A late user is still training, and one whose partial work was dropped can answer.
        present = {
            trip.plan.user
            for trip in trips
            if trip.status not in ("late", "lost")
            and (not trace or trace.stays(trip.plan.user, clock))
        }
        self._federation.nodes.refresh()
        return self._session.unmask({work.user for work in self._summed}, present)

    @override
    def _costs(self) -> tuple[float | None, int]:
        return self._federation.timing.now(round(self._session.seconds, 6)), self._session.bytes
