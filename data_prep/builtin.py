"""The default data: the FedProx paper's Synthetic(1,1), from a fixed seed, held in memory."""

from collections.abc import Iterator
from io import BytesIO

import numpy as np

from common.dataset import Dataset, Samples
from common.schema import Schema
from data_prep.writer import write_files


def _users() -> Iterator[tuple[str, Samples, Samples]]:
    # The legacy generator, because NumPy promises never to change its streams.
    rng = np.random.RandomState(0)
    sizes = rng.lognormal(4, 2, 30).astype(int) + 50
    model_means, data_means = rng.normal(0, 1, 30), rng.normal(0, 1, 30)
    centres = [rng.normal(mean, 1, 60) for mean in data_means]
    for index, size in enumerate(sizes):
        w, b = rng.normal(model_means[index], 1, (60, 10)), rng.normal(model_means[index], 1, 10)
        x = rng.normal(centres[index], np.arange(1, 61) ** -0.6, (size, 60)).astype(np.float32)
        y = (x @ w + b).argmax(axis=1).astype(np.int32)
        cut = int(0.9 * size)
        yield f"f_{index:05d}", Samples(x[:cut], y[:cut]), Samples(x[cut:], y[cut:])


def builtin_dataset() -> Dataset:
    train, test = BytesIO(), BytesIO()
    schema = Schema(kind="vector", shape=(60,), classes=10, default_model="softmax")
    write_files(train, test, schema, _users())
    return Dataset("the built-in Synthetic(1,1)", train, test)
