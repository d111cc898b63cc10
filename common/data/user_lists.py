"""Sorted lists of users. With a million of them, a user is best known by its place in one."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, islice

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
MANY_USERS = 10_000
"""Beyond this, fedpace avoids whatever takes a step for each user."""
_NAMES = TypeAdapter(list[str], config={"cache_strings": False})


def index_of(users: Sequence[str], user: str) -> int | None:
    place = bisect_left(users, user)
    return place if place < len(users) and users[place] == user else None


def among(users: list[str], mask: Mask) -> list[str]:
    return users if mask.all() else list(compress(users, mask.tolist()))


def as_array(users: list[str]) -> NDArray[np.uint8]:
    return np.frombuffer(_NAMES.dump_json(users), np.uint8)


def from_array(array: NDArray[np.uint8]) -> list[str]:
    """Raises ValueError unless it is JSON, with each user once and in order."""
    users = _NAMES.validate_json(array.tobytes())
    if not all(map(operator.lt, users, islice(users, 1, None))):
        raise ValueError("the users are not in order")
    return users


def as_bits(mask: Mask) -> bytes:
    return np.packbits(mask).tobytes()


def from_bits(bits: bytes, users: int) -> Mask:
    return np.unpackbits(np.frombuffer(bits.ljust(1, b"\0"), np.uint8), count=users).astype(bool)
