"""A private test of equality, by Diffie-Hellman on the curve P-256: Meadows 1986.

Blinding with two secrets gives the same point in either order, and without a secret nobody can test
a guess against a blinded point.
"""

import hashlib
from contextlib import suppress
from itertools import count

from cryptography.hazmat.primitives.asymmetric import ec

from fedpace.common.secure.primitives import derive


def to_point(message: bytes) -> bytes:
    """Hash a message to the x coordinate of a point. About half of all hashes are one."""
    for attempt in count():
        with suppress(ValueError):
            _point(x := hashlib.sha256(attempt.to_bytes(4) + message).digest())
            return x
    raise AssertionError


def blind(secret: bytes, points: list[bytes]) -> list[bytes]:
    """Multiply each point by a number that follows from the secret."""
    number = 1 + int.from_bytes(derive(secret, "blinding", length=31))
    key = ec.derive_private_key(number, ec.SECP256R1())
    return [key.exchange(ec.ECDH(), _point(x)) for x in points]


def _point(x: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), b"\2" + x)
