"""Compressing a delta of the trainable weights, and decoding it."""

import math
from typing import Any

import numpy as np

from fedpace.common.config import Compression
from fedpace.common.model.weights import Layout, Vector, Weights

# Values that share one 8-bit scale, so that a large one coarsens only its neighbours.
BLOCK = 1024
# The name, in a user's client state, of what its uploads have left out so far.
RESIDUAL = "residual"


def encoded_layout(size: int, compression: Compression) -> Layout:
    """Return the layout of a compressed delta of that size."""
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
def encode(delta: Vector, compression: Compression) -> Weights:
    """Return the compressed delta. NaN and infinity survive, so that the server sees a
    divergence."""
    if compression.method == "float16":
        return [delta.astype(np.float16)]
    if compression.method == "int8":
        scales = np.maximum.reduceat(np.abs(delta), np.arange(0, delta.size, BLOCK)) / 127
        levels = np.nan_to_num(delta / scales.repeat(BLOCK)[: delta.size])
        return [np.rint(levels).clip(-127, 127).astype(np.int8), scales]
    kept = _kept(delta.size, compression)
    indices = np.sort(np.argpartition(np.abs(delta), -kept)[-kept:])
    return [indices.astype(np.uint32), delta[indices]]


@np.errstate(all="ignore")
def decode(arrays: Weights, size: int, compression: Compression) -> Vector:
    """Return the delta, given arrays in the encoded layout. Raise IndexError for a position beyond
    `size`."""
    if compression.method == "float16":
        return arrays[0].astype(np.float32)
    if compression.method == "int8":
        return np.multiply(arrays[0], arrays[1].repeat(BLOCK)[:size])
    delta = np.zeros(size, np.float32)
    delta[arrays[0]] = arrays[1]
    return delta


def _kept(size: int, compression: Compression) -> int:
    return max(1, math.ceil((compression.share or 1) * size - 1e-9))
