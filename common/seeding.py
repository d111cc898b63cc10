"""Random streams. Each is a function of its key alone, so no draw can disturb another."""

import hashlib
import json
import random

import numpy as np


def stream(
    seed: int, purpose: str, round_number: int = 0, user: str = "", repeat: int = 0
) -> np.random.Generator:
    """Return the generator for a key. `repeat` counts the earlier draws for that purpose, round and
    user."""
    parts = [seed, purpose, round_number, user] + [repeat] * (repeat > 0)
    key = hashlib.sha256(json.dumps(parts).encode()).digest()
    return np.random.default_rng(int.from_bytes(key))


def draw(
    seed: int | None,
    purpose: str,
    round_number: int,
    size: int,
    count: int | None = None,
    repeat: int = 0,
) -> list[int]:
    """Return `count` of range(size), or all of it shuffled. Without a seed the draw is secret."""
    if seed is None:
        return random.SystemRandom().sample(range(size), count or size)
    rng = stream(seed, purpose, round_number, repeat=repeat)
    return list(rng.choice(size, count, replace=False) if count else rng.permutation(size))
