"""Counts and real numbers as integers that nodes can mask, and whose sum is exact."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.protocol.secure import SumMasks
from fedpace.common.secure.primitives import KeyPair, apply_masks
from fedpace.common.tasks.metrics import UNIT, Exact

# A number takes this many words of 16 bits, so that 2^16 of them add up without a carry. One more
# word counts those that are not finite.
WORDS, MOST_PARTS, LARGEST = 20, 2**16, 2**300


class Totals(NamedTuple):
    """One part of a sum, or the sum."""

    counts: NDArray[np.uint32]
    numbers: Exact


def exact(value: float) -> int | None:
    """Return a number in multiples of `UNIT`, or None if it is too large or is not finite."""
    return int(value / UNIT) if abs(value) < LARGEST * UNIT else None


def real(number: int | None) -> float:
    """Undo `exact`."""
    return float("nan") if number is None else number * UNIT


def encode(totals: Totals, keys: KeyPair, masks: SumMasks) -> NDArray[np.uint32]:
    """Return a part under masks that cancel in the sum of all parts."""
    words = b"".join(
        bytes(2 * WORDS) + b"\1\0"
        if number is None or abs(number) >= LARGEST
        else number.to_bytes(2 * WORDS, "little", signed=True) + bytes(2)
        for number in totals.numbers
    )
    values = np.concatenate([totals.counts, np.frombuffer(words, "<u2")], dtype=np.uint32)
    pairs = ((key, sorted((masks.part, other)), other) for other, key in masks.others.items())
    apply_masks(
        values,
        (
            (keys.agree(key, "sum", masks.nonce.hex(), str(pair)), 1 if masks.part < other else -1)
            for key, pair, other in pairs
        ),
    )
    return values


def decode(parts: Sequence[NDArray[np.uint32]], counts: int) -> Totals:
    """Return the sum of all parts, each of which starts with so many counts."""
    total = np.asarray(np.sum(parts, axis=0, dtype=np.uint32))
    numbers: Exact = []
    for *words, missing in total[counts:].reshape(-1, WORDS + 1).tolist():
        value, half = (
            sum(word << 16 * index for index, word in enumerate(words)),
            1 << 16 * WORDS - 1,
        )
        numbers.append(None if missing else (value + half) % (2 * half) - half)
    return Totals(total[:counts], numbers)


def fits(parts: Sequence[NDArray[np.uint32]], counts: int) -> bool:
    """Return whether arrays could be the parts of one sum."""
    ((shape, dtype), *others) = {(part.shape, part.dtype) for part in parts}
    is_vector = not others and len(shape) == 1 and dtype == np.uint32
    return is_vector and shape[0] > counts and (shape[0] - counts) % (WORDS + 1) == 0


def masks_for(nodes: Sequence[bytes]) -> list[SumMasks]:
    """Return the masks of a new sum, given the public key of each part's node. Each node's first
    part is masked with every other node's, and its further parts with its first."""
    assert len(nodes) <= MOST_PARTS
    first: dict[bytes, int] = {}
    for part, key in enumerate(nodes):
        first.setdefault(key, part)
    others = [
        {n: k for k, n in first.items() if k != key} if first[key] == part else {}
        for part, key in enumerate(nodes)
    ]
    for part, key in enumerate(nodes):
        if part != first[key]:
            others[part][first[key]] = others[first[key]][part] = key
    nonce = os.urandom(16)
    return [SumMasks(nonce=nonce, part=part, others=each) for part, each in enumerate(others)]
