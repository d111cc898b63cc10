"""Shamir's secret sharing over GF(2^16), with a polynomial for each two bytes of the secret.

Libraries do this one field element at a time in Python, which takes minutes for a large cohort.
"""

import os
from functools import cache

import numpy as np
from numpy.typing import NDArray

# The field's polynomial, x^16 + x^12 + x^3 + x + 1, under which x generates every other element.
POLYNOMIAL, ORDER = 0x1100B, 2**16 - 1
MOST_SHARES = ORDER


@cache
def _tables() -> tuple[NDArray[np.uint16], NDArray[np.intp]]:
    """Return the powers of x and their logarithms. That of 0 leads to a run of zeros, so a product
    needs no branch."""
    cycle = [1]
    for _ in range(ORDER - 1):
        cycle.append((cycle[-1] << 1) ^ (POLYNOMIAL if cycle[-1] >> 15 else 0))
    logs = np.full(ORDER + 1, 2 * ORDER)
    logs[cycle] = np.arange(ORDER)
    return np.array(cycle * 2 + [0] * ORDER, np.uint16), logs


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Split a secret of an even length into shares. Share number n is at index n - 1."""
    assert threshold <= count <= MOST_SHARES
    (powers, logs), drawn = _tables(), os.urandom(len(secret) * (threshold - 1))
    values, points = np.zeros((count, len(secret) // 2), np.uint16), logs[1 : count + 1, None]
    for coefficients in np.frombuffer(drawn + secret, "<u2").reshape(threshold, -1):
        values = powers[logs[values] + points] ^ coefficients
    return [row.tobytes() for row in values.astype("<u2")]


def combine(shares: dict[int, bytes]) -> bytes:
    """Reconstruct a secret from shares, keyed by their numbers."""
    (powers, logs), points = _tables(), np.array(list(shares))
    values = np.frombuffer(b"".join(shares.values()), "<u2").reshape(len(points), -1)
    # Lagrange's weights at 0. The logarithm of the diagonal's zeros is a multiple of the order.
    weights = logs[points].sum() - logs[points] - logs[points[:, None] ^ points].sum(axis=1)
    terms = powers[logs[values] + (weights % ORDER)[:, None]]
    return bytes(np.bitwise_xor.reduce(terms).astype("<u2").tobytes())
