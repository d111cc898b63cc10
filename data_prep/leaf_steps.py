"""LEAF's sampling and splitting, with its calls to `random.Random` in its order."""

from collections.abc import Iterable, Iterator
from random import Random

import numpy as np

from fedpace.data_prep.source import Shard, User, join, take


def sample_niid(shards: Iterable[Shard], fraction: float, rng: Random) -> Iterator[Shard]:
    """Whole users in random order, up to a fraction of each shard's samples."""
    for shard in map(list, shards):
        room = int(fraction * sum(user.size for user in shard))
        taken = []
        rng.shuffle(shard)
        for user in shard:
            if room == 0:
                break
            if user.size > room:
                user = User.unsplit(user.name, take(user.train, rng.sample(range(room), room)))
            taken.append(user)
            room -= user.size
        yield taken


def sample_iid(
    shards: Iterable[Shard], fraction: float, user_fraction: float, rng: Random
) -> Iterator[Shard]:
    """A random fraction of each shard's samples, cut into new users of equal size."""
    named = 0
    for shard in filter(None, map(list, shards)):
        pool = join(user.train for user in shard)
        rows = np.array(rng.sample(range(len(pool.y)), int(fraction * len(pool.y))), int)
        count = max(1, round(user_fraction * len(shard)))
        size, larger = divmod(len(rows), count)
        ends = np.cumsum([size] * (count - larger) + [size + 1] * larger)
        groups = enumerate(np.split(rows, ends[:-1]), named)
        yield [User.unsplit(str(number), take(pool, group)) for number, group in groups]
        named += count


def split_by_sample(
    user: User, fraction: float, overlap: int, rng: Random, stratify: bool = False
) -> User | None:
    """None for a user who cannot have both halves.

    Overlapping windows of text are cut in order, with a gap, so that the halves share no text.
    """
    if user.size < 2:
        return None
    kept = max(1, int(fraction * user.size))
    if overlap:
        rows = np.arange(user.size)
        train, test = rows < kept, rows >= kept + overlap
    else:
        train = stratified(user.train.y, kept, rng) if stratify else chosen(user.size, kept, rng)
        test = ~train
    return User(user.name, take(user.train, train), take(user.train, test)) if test.any() else None


def stratified(labels: np.ndarray, wanted: int, rng: Random) -> np.ndarray:
    """Evenly spaced along the shuffled classes, so each gives its share to within one sample."""
    shuffled = np.array(rng.sample(range(len(labels)), len(labels)))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    places = (np.arange(wanted) * len(labels) + rng.randrange(len(labels))) // wanted
    taken = np.zeros(len(labels), bool)
    taken[by_class[places]] = True
    return taken


def chosen(count: int, wanted: int, rng: Random) -> np.ndarray:
    taken = np.zeros(count, bool)
    taken[rng.sample(range(count), wanted)] = True
    return taken
