"""Key agreement and ciphers, all from the library `cryptography`."""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

# Values are masked this many at a time, so that they stay in the cache for every mask.
CHUNK = 2**16
_ZEROS = memoryview(bytes(4 * CHUNK))

SeededMask = tuple[bytes, int]
"""A key, and 1 to add its pseudorandom stream or -1 to subtract it."""


def derive(secret: bytes, *purpose: str, length: int = 16) -> bytes:
    """Derive a key for one purpose from a secret, with HKDF-SHA256."""
    return HKDF(hashes.SHA256(), length, None, repr(purpose).encode()).derive(secret)


def commitment(seed: bytes) -> bytes:
    """Return a hash by which a reconstructed seed can be verified."""
    return hashlib.sha256(derive(seed, "commitment")).digest()


class KeyPair:
    """An X25519 key pair, derived from a seed that is short enough for secret sharing."""

    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derive(seed, "x25519", length=32))
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, other: bytes, *purpose: str) -> bytes:
        """Derive a key that is shared with the owner of the public key `other`."""
        return derive(self._private.exchange(X25519PublicKey.from_public_bytes(other)), *purpose)

    def seal(self, other: bytes, sender: str, holder: str, plaintext: bytes) -> bytes:
        """Encrypt the one message from `sender` to `holder`, with AES-GCM."""
        # Each key encrypts one message, so its nonce can be fixed.
        return AESGCM(self.agree(other, "seal", sender, holder)).encrypt(bytes(12), plaintext, None)

    def open(self, other: bytes, sender: str, holder: str, sealed: bytes) -> bytes:
        """Decrypt and authenticate what `seal` produced."""
        return AESGCM(self.agree(other, "seal", sender, holder)).decrypt(bytes(12), sealed, None)

    def pairwise(self, user: str, neighbours: dict[str, bytes]) -> list[SeededMask]:
        """Return a user's mask with each neighbour, which that neighbour's mask cancels."""
        return [(self.agree(key, "mask"), 1 if user < n else -1) for n, key in neighbours.items()]


def self_mask(seed: bytes) -> SeededMask:
    """Return a user's self mask, which the server removes once it has reconstructed the seed."""
    return derive(seed, "mask"), 1


def apply_masks(values: NDArray[np.uint32], masks: Iterable[SeededMask]) -> None:
    """Add the masks to the values in place, modulo 2^32. The streams are AES in counter mode."""
    ciphers = [(Cipher(algorithms.AES(k), modes.CTR(bytes(16))).encryptor(), s) for k, s in masks]
    buffer = bytearray(4 * CHUNK + 16)
    stream = np.frombuffer(buffer, "<u4", CHUNK)
    for start in range(0, values.size, CHUNK):
        part = values[start : start + CHUNK]
        for cipher, sign in ciphers:
            cipher.update_into(_ZEROS[: part.nbytes], buffer)
            (np.add if sign > 0 else np.subtract)(part, stream[: part.size], out=part)
