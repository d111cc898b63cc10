"""Random streams. Each is a function of its key alone, so no draw can disturb another."""

import hashlib
import json

import numpy as np


def stream(seed: int, purpose: str, round_number: int = 0, user: str = "") -> np.random.Generator:
    key = hashlib.sha256(json.dumps([seed, purpose, round_number, user]).encode()).digest()
    return np.random.default_rng(int.from_bytes(key))
