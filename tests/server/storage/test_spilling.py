"""What waits its turn in a round goes to the disk, and no byte of the run changes for it."""

import tracemalloc

import numpy as np
import pytest

from fedpace.server.aggregation.robust import TrimmedMean
from fedpace.server.storage.arrays import SpillBuffer
from fedpace.server.trips import Update
from tests.support import memory, toy
from tests.support.helpers import record

WIDTH, USERS = 20_000, 40
MODEL_BYTES = 4 * 3 * WIDTH
KINDS = {
    "scaffold": {"algorithm.name": "scaffold"},
    "a slow node": {},
    "own models": {"algorithm.name": "ditto"},
    "over-selection": {"fleet.over_selection": 0.1, "fleet.clock": "real"}
    | {"fleet.devices": [{"step_rate": 10, "jitter": 0.5}]},
    "median": {"algorithm.aggregate": "median"},
    "a buffer": {"algorithm.schedule": "fedbuff"}
    | {"stragglers.share": 0.1, "train.concurrency": 3},
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    rng = np.random.default_rng(0)

    def samples():
        return rng.random((1, WIDTH), np.float32) / 100, rng.integers(3, size=1, dtype=np.int32)

    users = {str(number): (samples(), samples()) for number in range(USERS + 4)}
    return toy.write(tmp_path_factory.mktemp("wide"), users, WIDTH)


@pytest.mark.parametrize("kind", KINDS)
def test_memory_does_not_grow_with_the_cohort(quick, wide, feddyn, monkeypatch, kind):
    def run(cohort):
        keys = toy.settings(wide, rounds=2, eval__users=1, train__clients_per_round=cohort)
        keys |= {"algorithm.name": feddyn} if kind == "a buffer" else {}
        tracemalloc.start()
        try:
            folder = quick(keys | KINDS[kind], memory.devices(wide, None, 1))
            return tracemalloc.get_traced_memory()[1], record(folder)["model_sha256"]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("fedpace.server.aggregation.robust.SORTED_VALUES", WIDTH)
    # The trips in hand are limited by the workers, and a small cohort should reach that limit too.
    monkeypatch.setattr("fedpace.server.schedules.simulated.AHEAD", 1)
    held, expected = run(USERS)
    monkeypatch.setattr("fedpace.server.storage.arrays.ROOM_BYTES", MODEL_BYTES)
    # Twice, since Python's own tables may happen to grow during one.
    (few, _), (many, digest) = run(10), min(run(USERS), run(USERS))
    assert digest == expected
    assert many - few < 3 * MODEL_BYTES < 12 * MODEL_BYTES < held - few


@pytest.mark.parametrize("shape", [(), (1,), (0,), (5, 2), (41,), (3, 4, 7)])
def test_a_trimmed_mean_in_pieces_has_the_bytes_of_a_whole_one(tmp_path, monkeypatch, shape):
    monkeypatch.setattr("fedpace.server.aggregation.robust.SORTED_VALUES", 100)
    monkeypatch.setattr("fedpace.server.storage.arrays.ROOM_BYTES", 200)
    users = np.random.default_rng(0).normal(size=(20, *shape))
    mean = TrimmedMean(0.1, SpillBuffer(tmp_path))
    for values in users:
        mean.add(Update(None, [np.asarray(values)], []))
    (found,) = mean.result()
    assert found.shape == shape
    assert found.tobytes() == np.sort(users, axis=0)[2:18].mean(axis=0).tobytes()
    assert not list(tmp_path.iterdir())
