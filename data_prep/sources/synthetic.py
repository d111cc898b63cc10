"""The synthetic datasets of FedProx (Li et al. 2020) and LEAF (Caldas et al. 2018).

Both use NumPy's legacy generator, whose streams are promised never to change.
"""

from collections.abc import Iterator

import numpy as np

from fedpace.common.data.samples import Samples
from fedpace.data_prep import limits
from fedpace.data_prep.numeric import VectorEncoder
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, Source, User

LEAF_SEED = 931231
_SUPPORTED = frozenset({"users", "features", "classes"})


class _SyntheticEncoder(VectorEncoder):
    """An encoder of generated vectors, whose classes are fixed and which takes no options."""

    supported = frozenset()

    def __init__(self, features: int, classes: int) -> None:
        super().__init__((features,), tuple(map(str, range(classes))))


def _feature_stds(features: int, sizes: Array) -> Array:
    """Check the data's size, and return each feature's deviation: the j-th has variance j^-1.2."""
    size = 4 * features * int(sizes.sum())
    limits.check_size(
        "The generated data", size, limits.TABLE_BYTES, "Lower --users or --features."
    )
    return np.arange(1, features + 1) ** -0.6


def fedprox(options: PrepareOptions, iid: bool = False) -> Source:
    """Generate FedProx's Synthetic(alpha, beta), or with `iid` its variant with one
    distribution."""
    count, features, classes = options.users or 30, options.features, options.classes or 10
    seed = options.seed or 0

    def users() -> Iterator[User]:
        rng = np.random.RandomState(seed)
        sizes = rng.lognormal(4, 2, count).astype(int) + 50
        stds = _feature_stds(features, sizes)

        def model(mean: float) -> tuple[Array, Array]:
            return rng.normal(mean, 1, (features, classes)), rng.normal(mean, 1, classes)

        model_means = rng.normal(0, options.alpha, count)
        centres = [rng.normal(mean, 1, features) for mean in rng.normal(0, options.beta, count)]
        shared = model(0) if iid else None
        for index, size in enumerate(sizes):
            w, b = shared or model(model_means[index])
            x = rng.normal(0 if iid else centres[index], stds, (size, features))
            x = x.astype(np.float32)
            y = (x @ w + b).argmax(axis=1).astype(np.int32)
            cut = int(0.9 * size)
            yield User(f"f_{index:05d}", Samples(x[:cut], y[:cut]), Samples(x[cut:], y[cut:]))

    supported = _SUPPORTED if iid else _SUPPORTED | {"alpha", "beta"}
    encoder, shards = _SyntheticEncoder(features, classes), map(list, [users()])
    return Source("FedProx synthetic", encoder, shards, split=True, supported=supported, seed=seed)


def leaf(options: PrepareOptions) -> Source:
    """Generate LEAF's synthetic dataset."""
    count, features, classes = options.users or 1000, options.features, options.classes or 5
    seed = LEAF_SEED if options.seed is None else options.seed

    def users() -> Iterator[User]:
        sizes = np.minimum(np.random.RandomState(seed).lognormal(3, 2, count).astype(int) + 5, 1000)
        stds = _feature_stds(features, sizes)
        rng = np.random.RandomState(seed)
        base = rng.normal(0, 1, (features + 1, classes))
        cluster = rng.normal(rng.normal(), 1)
        for index, size in enumerate(sizes):
            rng.random_sample()  # LEAF draws which cluster, though there is only one.
            x = rng.normal(rng.normal(rng.normal(), 1, features), stds, (size, features))
            w = base * rng.normal(cluster, 0.1)
            y = (w[0] + x @ w[1:] + rng.normal(0, 0.1, (size, classes))).argmax(axis=1)
            yield User.unsplit(str(index), Samples(x.astype(np.float32), y.astype(np.int32)))

    encoder, shards = _SyntheticEncoder(features, classes), map(list, [users()])
    return Source("LEAF synthetic", encoder, shards, supported=_SUPPORTED, seed=seed)
