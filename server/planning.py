"""Who trains in a round, and how much. It follows from the seed, unless the noise is secret."""

import math
import random
from dataclasses import dataclass

from common.config import Config
from common.seeding import stream
from common.workload import examples_seen, steps_per_epoch


@dataclass(frozen=True)
class Job:
    user: str
    samples: int
    batch_size: int
    steps_planned: int
    steps_asked: int
    """Fewer than planned for a drawn straggler."""

    def weight(self, weighting: str, steps_done: int) -> int:
        if weighting == "work":
            return examples_seen(steps_done, self.samples, self.batch_size)
        return self.samples if weighting == "samples" else 1


def plan_round(config: Config, sizes: dict[str, int], users: list[str], number: int) -> list[Job]:
    """Draw from the sorted `users`. Jobs are in summing order: largest first, then by id."""
    asked = math.ceil(config.train.clients_per_round * (1 + config.fleet.over_selection) - 1e-9)
    count = min(asked, len(users))
    picks = _sample(config, "cohort", number, len(users), count)
    cohort = sorted((users[index] for index in picks), key=lambda user: (-sizes[user], user))
    # Ranks rather than a draw of k, so that a larger share adds stragglers to a smaller one's.
    ranks = _sample(config, "stragglers", number, count)
    stragglers = math.floor(config.stragglers.share * count + 0.5 + 1e-9)
    return [
        _job(config, number, user, sizes[user], straggles=bool(rank < stragglers))
        for user, rank in zip(cohort, ranks, strict=True)
    ]


def _sample(config: Config, purpose: str, number: int, size: int, count: int = 0) -> list[int]:
    """`count` of range(size), or all of it shuffled."""
    if config.privacy.noise == "secret":
        # Sampling adds to privacy only while nobody can work out who was drawn.
        return random.SystemRandom().sample(range(size), count or size)
    rng = stream(config.seed, purpose, number)
    return list(rng.choice(size, count, replace=False) if count else rng.permutation(size))


def _job(config: Config, number: int, user: str, samples: int, straggles: bool) -> Job:
    train = config.train
    batch_size = samples if train.batch_size == "full" else min(train.batch_size, samples)
    epoch = steps_per_epoch(samples, batch_size)
    planned = asked = train.steps or epoch * (train.epochs or 1)
    if straggles:
        unit = epoch if config.stragglers.unit == "epoch" else 1
        units = planned // unit
        draw = stream(config.seed, "partial work", number, user)
        asked = unit * int(draw.integers(1, units)) if units > 1 else 0
    return Job(user, samples, batch_size, planned, asked)
