"""The samples that a node keeps in memory."""

import tracemalloc
from types import SimpleNamespace

import numpy as np

from fedpace.client.data import training_samples
from fedpace.client.sample_cache import stored_samples
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from tests.support import toy


class Large:
    """A dataset whose users each have 8 MiB."""

    reads = 0

    def stored(self, user, split):
        self.reads += 1
        return Samples(np.zeros((1, 2**23), np.uint8), np.zeros(1, np.int32))


def test_users_are_read_once_while_they_fit_and_memory_stops_at_128_mib():
    dataset = Large()
    stored_samples.cache_clear()
    tracemalloc.start()
    try:
        for user in [*range(10), *range(10)]:
            stored_samples(dataset, user, "train")
        assert dataset.reads == 10
        for user in range(100):
            stored_samples(dataset, user, "train")
        assert tracemalloc.get_traced_memory()[0] <= 2**27
    finally:
        tracemalloc.stop()
        stored_samples.cache_clear()


def test_code_that_writes_to_its_samples_changes_no_later_trip(toy_data):
    dataset, task = Dataset.open(toy_data), SimpleNamespace(seed=0, validation=0)
    for part in training_samples(dataset, task, "b"):
        part[:] = 0
    for found, stored in zip(training_samples(dataset, task, "b"), toy.USERS["b"][0], strict=True):
        np.testing.assert_array_equal(found, stored)
