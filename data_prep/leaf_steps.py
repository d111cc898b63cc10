"""LEAF's sampling and splitting, which call `random.Random` in the same order as LEAF does."""

from collections.abc import Iterable, Iterator
from random import Random

import numpy as np

from fedpace.data_prep.source import Shard, User, join, take


def sample_niid(shards: Iterable[Shard], fraction: float, rng: Random) -> Iterator[Shard]:
    """Sample whole users in random order, up to a fraction of each shard's samples."""
    for shard in map(list, shards):
        remaining = int(fraction * sum(user.size for user in shard))
        taken = []
        rng.shuffle(shard)
        for user in shard:
            if remaining == 0:
                break
            if user.size > remaining:
                user = User.unsplit(
                    user.name, take(user.train, rng.sample(range(remaining), remaining))
                )
            taken.append(user)
            remaining -= user.size
        yield taken


def sample_iid(
    shards: Iterable[Shard], fraction: float, user_fraction: float, rng: Random
) -> Iterator[Shard]:
    """Sample a fraction of each shard's samples, and cut them into new users of equal size."""
    first_id = 0
    for shard in filter(None, map(list, shards)):
        pool = join(user.train for user in shard)
        rows = np.array(rng.sample(range(len(pool.y)), int(fraction * len(pool.y))), int)
        count = max(1, round(user_fraction * len(shard)))
        size, larger = divmod(len(rows), count)
        ends = np.cumsum([size] * (count - larger) + [size + 1] * larger)
        groups = enumerate(np.split(rows, ends[:-1]), first_id)
        yield [User.unsplit(str(user_id), take(pool, group)) for user_id, group in groups]
        first_id += count


def split_by_sample(
    user: User, fraction: float, overlap: int, rng: Random, stratify: bool = False
) -> User | None:
    """Split a user's samples into train and test, or return None if it has too few.

    Overlapping windows of text are cut in order, with a gap, so that the two splits share no text.
    """
    if user.size < 2:
        return None
    train_size = max(1, int(fraction * user.size))
    if overlap:
        rows = np.arange(user.size)
        train, test = rows < train_size, rows >= train_size + overlap
    else:
        train = (
            stratified_mask(user.train.y, train_size, rng)
            if stratify
            else random_mask(user.size, train_size, rng)
        )
        test = ~train
    return User(user.name, take(user.train, train), take(user.train, test)) if test.any() else None


def stratified_mask(labels: np.ndarray, wanted: int, rng: Random) -> np.ndarray:
    """Return a random mask of `wanted` samples that has each class's share to within one."""
    shuffled = np.array(rng.sample(range(len(labels)), len(labels)))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    indices = (np.arange(wanted) * len(labels) + rng.randrange(len(labels))) // wanted
    taken = np.zeros(len(labels), bool)
    taken[by_class[indices]] = True
    return taken


def random_mask(count: int, wanted: int, rng: Random) -> np.ndarray:
    """Return a random mask that selects `wanted` of `count` items."""
    taken = np.zeros(count, bool)
    taken[rng.sample(range(count), wanted)] = True
    return taken
