"""Sorted lists of user ids. With a million users, an index or a mask is cheaper than an id."""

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
"""The number of users above which fedpace avoids any Python loop over all of them."""
STRINGS = TypeAdapter(list[str], config={"cache_strings": False})


def index_of(users: Sequence[str], user: str) -> int | None:
    """Return a user's index in a sorted list, or None if it is absent."""
    index = bisect_left(users, user)
    return index if index < len(users) and users[index] == user else None


def among(users: list[str], mask: Mask) -> list[str]:
    """Return the users that the mask selects."""
    return users if mask.all() else list(compress(users, mask.tolist()))


def as_array(users: list[str]) -> NDArray[np.uint8]:
    """Encode user ids as the bytes of a JSON list."""
    return np.frombuffer(STRINGS.dump_json(users), np.uint8)


def from_array(array: NDArray[np.uint8]) -> list[str]:
    """Decode the result of `as_array`.

    It raises ValueError unless the ids are unique and sorted.
    """
    users = STRINGS.validate_json(array.tobytes())
    if not all(map(operator.lt, users, islice(users, 1, None))):
        raise ValueError("the users are not in order")
    return users


def as_bits(mask: Mask) -> bytes:
    """Pack a mask into one bit for each user."""
    return np.packbits(mask).tobytes()


def from_bits(bits: bytes, users: int) -> Mask:
    """Unpack a mask over that many users."""
    return np.unpackbits(np.frombuffer(bits.ljust(1, b"\0"), np.uint8), count=users).astype(bool)
