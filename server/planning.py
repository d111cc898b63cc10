"""Who trains in a round, and how much. All of it follows from the seed."""

import math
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
    count = min(config.train.clients_per_round, len(users))
    picks = stream(config.seed, "cohort", number).choice(len(users), count, replace=False)
    cohort = sorted((users[index] for index in picks), key=lambda user: (-sizes[user], user))
    # Ranks rather than a draw of k, so that a larger share adds stragglers to a smaller one's.
    ranks = stream(config.seed, "stragglers", number).permutation(count)
    stragglers = math.floor(config.stragglers.share * count + 0.5 + 1e-9)
    return [
        _job(config, number, user, sizes[user], straggles=bool(rank < stragglers))
        for user, rank in zip(cohort, ranks, strict=True)
    ]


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
