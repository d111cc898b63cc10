"""Merging work that started from earlier models. FedBuff (Nguyen et al. 2022, arXiv:2106.06639)
adds users' changes, and FedAsync (Xie et al. 2019, arXiv:1903.03934) moves towards their models."""

import numpy as np

from fedpace.common.errors import RunError
from fedpace.common.model.weights import DeviceUpdate, Vector, Weights
from fedpace.server.algorithms.base import Work
from fedpace.server.algorithms.merging import Merger
from fedpace.server.algorithms.pipeline import ServerAlgorithm
from fedpace.server.state import PartState, ServerState
from fedpace.server.storage.arrays import SpilledArrays


class Buffer(Merger):
    """Users set out while it fills. A replay knows only in which round they did, so a part's
    correction must find the part as the round began, and the work waits until the step."""

    def __init__(self, algorithm: ServerAlgorithm, state: ServerState) -> None:
        super().__init__(algorithm, state)
        self._count, self._waiting = 0, list[tuple[Work, SpilledArrays, SpilledArrays]]()
        self._at_first = self._chain.snapshot() if self._chain.corrects else None

    def add(self, work: Work, arrays: Weights | DeviceUpdate, start: Weights) -> None:
        assert not isinstance(arrays, DeviceUpdate)
        if self._at_first is None:
            self._add(work, arrays, start)
        else:
            needed = start if self._config.algorithm.schedule == "fedasync" else []
            self._waiting.append((work, self.overflow.park(arrays), self.overflow.park(needed)))

    def _add(self, work: Work, arrays: Weights, start: Weights) -> None:
        settings, trainable = self._config.algorithm, self._trainable
        change: Vector = self._chain.contribution(work, arrays[0])
        share = settings.discount(work.staleness) * (settings.alpha or 1)
        if settings.schedule == "fedasync":
            change = change + (self._vector(start) - self._start)
        # Statistics are mixed in either case, as a sum of changes could make a variance negative.
        pairs = zip(trainable.others(self._weights), arrays[1:], strict=True)
        others = [np.asarray((1 - share) * now + share * theirs) for now, theirs in pairs]
        self._aggregate.add([share * change, *others], work.weight)
        self._count += 1

    def _merged(self) -> Weights:
        if self._at_first is not None and not _same(self._at_first, self._chain.snapshot()):
            raise RunError(
                f"The algorithm {self._config.algorithm.name} changes its state in `correction`, "
                "which an asynchronous run could not replay. Do that in `contribution`."
            )
        for work, arrays, start in self._waiting:
            self._add(work, arrays.take(), start.take())
        merged = self._aggregate.result()
        if merged:
            # Over the buffer's size, also where faults have left places in it empty.
            merged[0] = merged[0] * (self._count / self._config.train.clients_per_round)
        return merged


def _same(before: dict[str, PartState], after: dict[str, PartState]) -> bool:
    return all(
        (old.user_rounds, old.arrays.keys()) == (new.user_rounds, new.arrays.keys())
        and all(array.tobytes() == new.arrays[key].tobytes() for key, array in old.arrays.items())
        for old, new in zip(before.values(), after.values(), strict=True)
    )
