"""Random numbers for differential privacy. Secret ones come from a cipher, since the state of an
ordinary generator can be worked out from its output."""

import os
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

# Pairs of normal values at a time, so that they stay in the cache.
CHUNK = 2**15
_ZEROS = memoryview(bytes(8 * CHUNK))


class RandomSource(Protocol):
    """The part of NumPy's generator that the server's sampling and noise use."""

    def random(self, size: int) -> NDArray[np.float64]:
        """Return values that are uniform between 0 and 1."""

    def standard_normal(self, size: int) -> NDArray[np.float64]:
        """Return values of the standard normal distribution."""


class CipherStream:
    """Random numbers from AES in counter mode. Without a key, nobody can repeat them."""

    def __init__(self, key: bytes | None = None) -> None:
        cipher = Cipher(algorithms.AES(key or os.urandom(16)), modes.CTR(bytes(16)))
        self._cipher, self._buffer = cipher.encryptor(), bytearray(8 * CHUNK + 16)

    def random(self, size: int) -> NDArray[np.float64]:
        """Return values that are uniform between 0 and 1, and are neither."""
        bits = np.frombuffer(self._cipher.update(bytes(8 * size)), "<u8") >> 12
        return np.asarray((bits + 0.5) / 2**52)

    def standard_normal(self, size: int) -> NDArray[np.float64]:
        """Return values of the standard normal distribution."""
        from scipy.special import ndtri

        return np.asarray(ndtri(self.random(size)))

    def fill_normal(self, out: NDArray[np.float32]) -> None:
        """Fill a vector with standard normal values by the Box-Muller transform, which in single
        precision is quick enough for every step of training."""
        for start in range(0, out.size, 2 * CHUNK):
            part = out[start : start + 2 * CHUNK]
            pairs = (part.size + 1) // 2
            self._cipher.update_into(_ZEROS[: 8 * pairs], self._buffer)
            values = np.frombuffer(self._buffer, "<i4", 2 * pairs).astype(np.float32)
            radius, angle = values[:pairs], values[pairs:]
            # Small uniform values keep all their bits, so the tails reach 6.6 deviations.
            radius += 0.5
            np.abs(radius, out=radius)
            radius *= 2.0**-31
            np.log(radius, out=radius)
            radius *= -2
            np.sqrt(radius, out=radius)
            angle *= np.pi * 2.0**-31
            np.multiply(np.cos(angle), radius, out=part[:pairs])
            rest = part.size - pairs
            np.multiply(np.sin(angle, out=angle)[:rest], radius[:rest], out=part[pairs:])
