"""Key agreement, ciphers and secret sharing, all from libraries."""

import hashlib
from collections.abc import Iterable

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

# Values at a time, so that every mask is added while they are in the cache.
CHUNK = 2**16
_ZEROS = memoryview(bytes(4 * CHUNK))

SeededMask = tuple[bytes, int]
"""A key, and 1 to add its stream or -1 to take it away."""


def derive(secret: bytes, *purpose: str, length: int = 16) -> bytes:
    return HKDF(hashes.SHA256(), length, None, repr(purpose).encode()).derive(secret)


def commitment(seed: bytes) -> bytes:
    return hashlib.sha256(derive(seed, "commitment")).digest()


class KeyPair:
    """X25519, from a seed that is short enough to be shared."""

    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derive(seed, "x25519", length=32))
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, other: bytes, *purpose: str) -> bytes:
        return derive(self._private.exchange(X25519PublicKey.from_public_bytes(other)), *purpose)

    def seal(self, other: bytes, sender: str, holder: str, text: bytes) -> bytes:
        # Each key seals one text, so its nonce can be fixed.
        return AESGCM(self.agree(other, "seal", sender, holder)).encrypt(bytes(12), text, None)

    def open(self, other: bytes, sender: str, holder: str, sealed: bytes) -> bytes:
        return AESGCM(self.agree(other, "seal", sender, holder)).decrypt(bytes(12), sealed, None)

    def pairwise(self, user: str, neighbours: dict[str, bytes]) -> list[SeededMask]:
        """Each is cancelled by the neighbour's own."""
        return [(self.agree(key, "mask"), 1 if user < n else -1) for n, key in neighbours.items()]


def own_mask(seed: bytes) -> SeededMask:
    return derive(seed, "mask"), 1


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Share number n is at place n - 1."""
    return [share for _, share in Shamir.split(threshold, count, secret, ssss=False)]


def combine(shares: dict[int, bytes]) -> bytes:
    return Shamir.combine(list(shares.items()), ssss=False)


def apply_masks(values: NDArray[np.uint32], masks: Iterable[SeededMask]) -> None:
    """In place, modulo 2^32, with AES in counter mode for the streams."""
    ciphers = [(Cipher(algorithms.AES(k), modes.CTR(bytes(16))).encryptor(), s) for k, s in masks]
    buffer = bytearray(4 * CHUNK + 16)
    stream = np.frombuffer(buffer, "<u4", CHUNK)
    for start in range(0, values.size, CHUNK):
        part = values[start : start + CHUNK]
        for cipher, sign in ciphers:
            cipher.update_into(_ZEROS[: part.nbytes], buffer)
            (np.add if sign > 0 else np.subtract)(part, stream[: part.size], out=part)
