"""The interface of an aggregator, and those that wrap another."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.errors import RunError
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.parts import Need, Part
from fedpace.server.aggregation.codecs import Codec
from fedpace.server.algorithms.pipeline import AlgorithmPipeline
from fedpace.server.ledger import LedgerBuilder
from fedpace.server.state import PartState
from fedpace.server.storage.arrays import SpillBuffer, SpilledArrays
from fedpace.server.trips import TripPlan, TripResult, Update


class Aggregator(Part, ABC):
    """Combines one round's updates. `begin`, `admit` and `end` are for privacy and masking."""

    def begin(self, plans: list[TripPlan]) -> float:
        """Prepare for a synchronous cohort, and return the fleet seconds that this took."""
        return 0

    def admit(self, trip: TripResult) -> TripResult:
        """Return an expected trip with what its node needs, or as failed if it cannot be summed."""
        return trip

    @abstractmethod
    def add(self, update: Update) -> None:
        """Add an accepted update. They come in summing order."""

    def end(self, ledger: LedgerBuilder, clock: float) -> float:
        """Finish a cohort whose replies were in at `clock`. Return the fleet seconds that this and
        `begin` took."""
        return 0

    @abstractmethod
    def result(self) -> Weights:
        """Return the aggregate in the codec's decoded form, or no arrays if there is none."""

    def snapshot(self) -> dict[str, PartState]:
        """Return what it remembers for later rounds, once its result has been taken."""
        return {}


class Wrapper(Aggregator):
    """An aggregator that passes everything on to another."""

    def __init__(self, inner: Aggregator) -> None:
        self._inner = inner

    @override
    def begin(self, plans: list[TripPlan]) -> float:
        return self._inner.begin(plans)

    @override
    def admit(self, trip: TripResult) -> TripResult:
        return self._inner.admit(trip)

    @override
    def add(self, update: Update) -> None:
        self._inner.add(update)

    @override
    def end(self, ledger: LedgerBuilder, clock: float) -> float:
        return self._inner.end(ledger, clock)

    @override
    def result(self) -> Weights:
        return self._inner.result()

    @override
    def snapshot(self) -> dict[str, PartState]:
        return self._inner.snapshot()


class Contributions(Wrapper):
    """Passes each delta through the algorithm's parts."""

    def __init__(self, inner: Aggregator, pipeline: AlgorithmPipeline) -> None:
        super().__init__(inner)
        self._pipeline = pipeline

    @override
    def add(self, update: Update) -> None:
        delta, *others = update.on_host
        delta = self._pipeline.contribution(update.work, delta)
        self._inner.add(replace(update, arrays=[delta, *others]))


class BufferedAggregator(Wrapper):
    """Combines updates that started from earlier models. FedBuff (Nguyen et al. 2022,
    arXiv:2106.06639) adds users' deltas."""

    needs = frozenset({Need.INDIVIDUAL_UPDATES})
    withholds: ClassVar = {Need.SYNCHRONOUS_ROUNDS: "the server steps while users train"}

    def __init__(self, inner: Aggregator, config: Config, codec: Codec) -> None:
        super().__init__(inner)
        self._config, self._codec, self._count = config, codec, 0

    @override
    def add(self, update: Update) -> None:
        settings = self._config.algorithm
        share = settings.discount(update.work.staleness) * (settings.alpha or 1)
        # Statistics are mixed in any case, as a sum of deltas could make a variance negative.
        pairs = zip(self._codec.others, update.on_host[1:], strict=True)
        others = [np.asarray((1 - share) * ours + share * theirs) for ours, theirs in pairs]
        self._inner.add(replace(update, arrays=[share * self._delta(update), *others]))
        self._count += 1

    @override
    def result(self) -> Weights:
        if merged := self._inner.result():
            # The divisor is the buffer's size, also where faults have left it partly empty.
            merged[0] = merged[0] * (self._count / self._config.train.clients_per_round)
        return merged

    def _delta(self, update: Update) -> Vector:
        return update.on_host[0]


class MixingAggregator(BufferedAggregator):
    """FedAsync (Xie et al. 2019, arXiv:1903.03934), which moves towards users' whole models."""

    withholds: ClassVar = BufferedAggregator.withholds | {Need.DELTAS: "whole models are mixed"}

    @override
    def _delta(self, update: Update) -> Vector:
        offset: Vector = self._codec.vector_of(update.start) - self._codec.vector
        return np.asarray(update.on_host[0] + offset)


class Deferred(Wrapper):
    """Holds an asynchronous round's updates back until its step. `contribution` may change what
    `correction` returns, and a replay could not tell which arrivals came before a trip started."""

    def __init__(
        self, inner: Aggregator, config: Config, pipeline: AlgorithmPipeline, spill: SpillBuffer
    ) -> None:
        super().__init__(inner)
        self._algorithm, self._pipeline, self._spill = config.algorithm, pipeline, spill
        self._at_first = pipeline.snapshot()
        self._waiting: list[tuple[Update, SpilledArrays, SpilledArrays]] = []

    @override
    def add(self, update: Update) -> None:
        start = update.start if self._algorithm.schedule == "fedasync" else []
        bare = Update(update.work, [], [], coverage=update.coverage)
        self._waiting.append((bare, self._spill.put(update.on_host), self._spill.put(start)))

    @override
    def result(self) -> Weights:
        after = self._pipeline.snapshot().values()
        if not all(map(PartState.equals, self._at_first.values(), after)):
            raise RunError(
                f"The algorithm {self._algorithm.name} changes its state in `correction`, which an "
                "asynchronous run could not replay. Do that in `contribution`."
            )
        for bare, arrays, start in self._waiting:
            self._inner.add(replace(bare, arrays=arrays.take(), start=start.take()))
        return self._inner.result()
