"""Encoding a user's weighted delta as 32-bit integers, and decoding the mean from a cohort's sum.

Two more values follow the delta: the user's loss, and by how much it exceeded the ranges.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.model.weights import Vector
from fedpace.common.protocol.secure import FixedPoint

EXTRAS, LOSS_RANGE, CHUNK = 2, 1024.0, 2**15


class Decoded(NamedTuple):
    """The weighted mean of a cohort's deltas and losses."""

    change: Vector
    loss: float | None
    """The mean loss, or None if any user's loss was out of range."""
    excess: int
    """0 if no value was clipped. Otherwise this many times the range covers every user's values.
    Where users vote on a clip, it is the number of clipped deltas."""


def encode(spec: FixedPoint, delta: Vector, weight: int, loss: float) -> NDArray[np.uint32]:
    """Encode one user's delta and loss. Its values stay within its weight's share of 31 bits, so no
    sum can overflow."""
    factor, encoded = weight * _scale(spec, spec.range), np.empty(delta.size + EXTRAS, np.int32)
    # Towards zero under privacy, so that rounding cannot carry the norm past the clip.
    to_integer, largest = np.trunc if spec.clip else np.rint, 0.0
    if spec.clip:
        norm = math.sqrt(np.square(delta, dtype=np.float64).sum())
        factor *= spec.clip / max(spec.clip, norm)
        largest = spec.range * (spec.votes and norm > spec.clip)
    for start in range(0, delta.size, CHUNK):
        part = delta[start : start + CHUNK].astype(np.float64)
        if not spec.clip and (part.max() > spec.range or part.min() < -spec.range):
            largest = max(largest, float(np.abs(part).max()))
            part = part.clip(-spec.range, spec.range)
        part *= factor
        encoded[start : start + part.size] = to_integer(part, out=part)
    encoded[-2] = round(min(max(loss, -LOSS_RANGE), LOSS_RANGE) * weight * _scale(spec, LOSS_RANGE))
    # Two counts in one integer, in base users + 1, so that the lower cannot carry into the upper.
    max_excess = max(1, (2**32 // spec.users - 1) // (spec.users + 1))
    excess = min(math.ceil(largest / spec.range), max_excess)
    encoded.view(np.uint32)[-1] = excess * (spec.users + 1) + (abs(loss) > LOSS_RANGE)
    return encoded.view(np.uint32)


def decode(spec: FixedPoint, total: NDArray[np.uint32], weight: int) -> Decoded:
    """Decode a sum of encoded updates, whose users have the total weight `weight`."""
    signed = total.view(np.int32)
    loss = float(signed[-2]) / (weight * _scale(spec, LOSS_RANGE))
    excess, large_losses = divmod(int(total[-1]), spec.users + 1)
    delta = signed[:-EXTRAS] / (weight * _scale(spec, spec.range))
    return Decoded(delta, None if large_losses else loss, excess)


def rounding_error(spec: FixedPoint, weight: int) -> float:
    """Return the standard deviation of the rounding error in each value of a decoded delta."""
    return math.sqrt(spec.users / 12) / (weight * _scale(spec, spec.range))


def _scale(spec: FixedPoint, limit: float) -> float:
    # Rounding adds at most a half for each user.
    return (2**31 - 1 - spec.users) / (limit * spec.total_weight)
