"""Merging when the server can read only the sum of users' changes."""

import math
from dataclasses import replace

import numpy as np

from fedpace.common.errors import FinalError, InputError
from fedpace.common.model.weights import DeviceUpdate, Weights, layout, size_in_bytes
from fedpace.common.protocol.secure import FixedPoint
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import SeededMask, apply_masks
from fedpace.server.algorithms.base import Work
from fedpace.server.algorithms.merging import Merger
from fedpace.server.algorithms.pipeline import ServerAlgorithm
from fedpace.server.state import ServerState

# Rounding is harmless while it is below these shares of the change or of the weights.
OF_CHANGE, OF_WEIGHTS = 1e-3, 1e-5


class MaskedSum(Merger):
    """Until it is revealed, the round has no work."""

    def __init__(self, algorithm: ServerAlgorithm, state: ServerState) -> None:
        super().__init__(algorithm, state)
        if self._chain.own_part_sees_users:
            raise InputError(
                f"{self._config.algorithm.title}.contribution would need single users' work, and "
                "under privacy.secure_aggregation the server sees only the sum."
            )
        size = sum(array.size for array in self._weights) + fixed_point.EXTRAS
        self._total = np.zeros(size, np.uint32)
        self._mean: Weights = []
        self._layout = layout([self._total])
        self.bytes_up = size_in_bytes(self._layout)
        self.summed: list[Work] = []

    def read(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights | DeviceUpdate:
        return self._well_formed(arrays)

    def add(self, work: Work, arrays: Weights | DeviceUpdate, start: Weights) -> None:
        assert not isinstance(arrays, DeviceUpdate)
        self._total += arrays[0]
        self.summed.append(work)

    def reveal(
        self, how: FixedPoint, masks: list[SeededMask], threshold: int
    ) -> fixed_point.Decoded:
        apply_masks(self._total, masks)
        found = fixed_point.decode(how, self._total, sum(work.weight for work in self.summed))
        change, count = found.change, len(self.summed)
        if how.clip:
            # Below the threshold there is no sum. If it came in whole at the threshold, one user
            # could move it by more than the two clips that the noise covers.
            change *= min(count, 2 * (count - threshold + 1)) / count
        parts = np.split(change, np.cumsum([array.size for array in self._weights])[:-1])
        changes = [part.reshape(a.shape) for part, a in zip(parts, self._weights, strict=True)]
        pairs = zip(*map(self._trainable.others, (self._weights, changes)), strict=True)
        vector = np.concatenate([changes[place].ravel() for place in self._trainable.positions])
        self._mean = [vector, *(np.asarray(old + moved) for old, moved in pairs)]
        self._chain.count(
            [
                replace(work, loss=math.nan if found.loss is None else found.loss)
                for work in self.summed
            ]
        )
        return found

    def check_range(self, how: FixedPoint, found: fixed_point.Decoded) -> None:
        if found.excess:
            raise FinalError(
                f"A user's change passed privacy.range = {how.range:g}, so the secure sum would be "
                f"wrong. Start a new run with privacy.range={4 * how.range * found.excess:g}. "
                "Changes so large can also mean data that is not scaled, or too high a train.lr."
            )
        error = fixed_point.rounding_error(how, sum(work.weight for work in self.summed))
        change = np.abs(found.change).max()
        # The weights are looked at only if the change does not settle it.
        sizes = (np.abs(array).max(initial=0) for array in self._weights)
        if error > OF_CHANGE * change and error > OF_WEIGHTS * max(sizes):
            raise FinalError(
                f"privacy.range = {how.range:g} is so wide that rounding would spoil the secure "
                f"sum. Start a new run with privacy.range={how.range / 1000:g} or less."
            )

    def _merged(self) -> Weights:
        return self._mean
