"""A change to the trainable weights, as fewer bytes and back."""

import math
from typing import Any

import numpy as np

from fedpace.common.config import Compression
from fedpace.common.model.weights import Layout, Vector, Weights

# Values that share one 8-bit scale, so that a large one coarsens only its neighbours.
BLOCK = 1024
# Among a user's belongings, what its uploads have left out so far.
RESIDUAL = "residual"


def encoded_layout(size: int, compression: Compression) -> Layout:
    parts: list[tuple[int, Any]]
    if compression.method == "float16":
        parts = [(size, np.float16)]
    elif compression.method == "int8":
        parts = [(size, np.int8), (-(-size // BLOCK), np.float32)]
    else:
        kept = _kept(size, compression)
        parts = [(kept, np.uint32), (kept, np.float32)]
    return [((length,), np.dtype(dtype).str) for length, dtype in parts]


@np.errstate(all="ignore")
def encode(change: Vector, compression: Compression) -> Weights:
    """NaN and infinity survive, so that the server sees a divergence."""
    if compression.method == "float16":
        return [change.astype(np.float16)]
    if compression.method == "int8":
        scales = np.maximum.reduceat(np.abs(change), np.arange(0, change.size, BLOCK)) / 127
        levels = np.nan_to_num(change / scales.repeat(BLOCK)[: change.size])
        return [np.rint(levels).clip(-127, 127).astype(np.int8), scales]
    kept = _kept(change.size, compression)
    indices = np.sort(np.argpartition(np.abs(change), -kept)[-kept:])
    return [indices.astype(np.uint32), change[indices]]


@np.errstate(all="ignore")
def decode(arrays: Weights, size: int, compression: Compression) -> Vector:
    """Takes arrays in the encoded layout. Raises IndexError for a position beyond `size`."""
    if compression.method == "float16":
        return arrays[0].astype(np.float32)
    if compression.method == "int8":
        return np.multiply(arrays[0], arrays[1].repeat(BLOCK)[:size])
    change = np.zeros(size, np.float32)
    change[arrays[0]] = arrays[1]
    return change


def _kept(size: int, compression: Compression) -> int:
    return max(1, math.ceil((compression.share or 1) * size - 1e-9))
