"""A user's weighted change as 32-bit integers, and the cohort's mean from their sum.

After the weights come two more: the user's loss, and by how much it has passed the ranges.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.model.weights import Vector
from fedpace.common.protocol.secure import FixedPoint

EXTRAS, LOSS_RANGE, CHUNK = 2, 1024.0, 2**15


class Decoded(NamedTuple):
    change: Vector
    loss: float | None
    """None if any user's was beyond its range."""
    excess: int
    """0 if the change is right. Otherwise no user's value passed this many times the range."""


def encode(how: FixedPoint, change: Vector, weight: int, loss: float) -> NDArray[np.uint32]:
    """No sum can overflow: a user's values stay within its weight's share of the 31 bits."""
    factor, found = weight * _unit(how, how.range), np.empty(change.size + EXTRAS, np.int32)
    # Towards zero under privacy, so that rounding cannot carry the norm past the clip.
    rounded, largest = np.trunc if how.clip else np.rint, 0.0
    if how.clip:
        factor *= how.clip / max(how.clip, math.sqrt(np.square(change, dtype=np.float64).sum()))
    for start in range(0, change.size, CHUNK):
        part = change[start : start + CHUNK].astype(np.float64)
        if not how.clip and (part.max() > how.range or part.min() < -how.range):
            largest = max(largest, float(np.abs(part).max()))
            part = part.clip(-how.range, how.range)
        found[start : start + part.size] = rounded(np.multiply(part, factor, out=part), out=part)
    found[-2] = round(min(max(loss, -LOSS_RANGE), LOSS_RANGE) * weight * _unit(how, LOSS_RANGE))
    # Two digits of a number, of which the lower cannot carry into the upper.
    most = max(1, (2**32 // how.users - 1) // (how.users + 1))
    excess = min(math.ceil(largest / how.range), most)
    found.view(np.uint32)[-1] = excess * (how.users + 1) + (abs(loss) > LOSS_RANGE)
    return found.view(np.uint32)


def decode(how: FixedPoint, total: NDArray[np.uint32], weight: int) -> Decoded:
    """`weight` is that of the users in the sum."""
    signed = total.view(np.int32)
    loss = float(signed[-2]) / (weight * _unit(how, LOSS_RANGE))
    excess, large_losses = divmod(int(total[-1]), how.users + 1)
    change = signed[:-EXTRAS] / (weight * _unit(how, how.range))
    return Decoded(change, None if large_losses else loss, excess)


def rounding_error(how: FixedPoint, weight: int) -> float:
    """The usual size of that in each value of a decoded change."""
    return math.sqrt(how.users / 12) / (weight * _unit(how, how.range))


def _unit(how: FixedPoint, limit: float) -> float:
    # Rounding adds at most a half for each user.
    return (2**31 - 1 - how.users) / (limit * how.total_weight)
