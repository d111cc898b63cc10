"""Drawing users. It follows from the seed, unless the privacy noise is secret."""

import random

from fedpace.common.config import Config
from fedpace.common.seeding import stream


def draw(
    config: Config, purpose: str, number: int, size: int, count: int | None = None, repeat: int = 0
) -> list[int]:
    """`count` of range(size), or all of it shuffled."""
    if config.privacy.noise == "secret":
        # Sampling adds to privacy only while nobody can work out who was drawn.
        return random.SystemRandom().sample(range(size), count or size)
    rng = stream(config.seed, purpose, number, repeat=repeat)
    return list(rng.choice(size, count, replace=False) if count else rng.permutation(size))
