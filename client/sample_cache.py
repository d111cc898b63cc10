"""The samples of the users that this process has read, kept in memory up to a limit."""

import threading

from cachetools import RRCache, cached

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples, Split

CACHE_BYTES = 2**27
# What the key and the two array objects take, which for a small user is most of its cost.
_ENTRY_BYTES = 1024


def _size(samples: Samples) -> int:
    return samples.x.nbytes + samples.y.nbytes + _ENTRY_BYTES


# An evaluation reads every user in turn, so evicting the least recently used would never hit.
@cached(RRCache(CACHE_BYTES, getsizeof=_size), lock=threading.Lock())
def stored_samples(dataset: Dataset, user: str, split: Split) -> Samples:
    """Return a user's samples as the file stores them. They are shared, and so read-only."""
    samples = dataset.stored(user, split)
    for part in samples:
        part.flags.writeable = False
    return samples
