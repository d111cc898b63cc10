"""Runs of random configs whose disk, network and nodes fail by lot. A seed decides it all."""

import random
import shutil
from collections import Counter

import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import FedpaceError
from fedpace.server.run.loop import run_to_end
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.faults import disk, network
from tests.faults.checks import assert_sound, seeds
from tests.faults.configs import random_settings
from tests.support import memory
from tests.support.helpers import record, table
from tests.support.processes import timeless
from tests.support.without_keras.numpy_engine import NumpyModel

TROUBLED_LIVES = 5
# In these an asynchronous run ends while it still waits for a silent node.
RARE_SEEDS = 810, 887
FORESEEN = (
    "No space left",
    "disk may be full",
    "Every node is gone",
    "No reply was usable",
    "nodes joined within",
    "times while it got ready",
)


def suffer(seed, data, folder):
    """Gives the finished run, and how often each fault struck."""
    rng, struck, run = random.Random(seed), Counter(), folder / "run"
    config, rate = to_config(random_settings(rng, data)), rng.choice([0, 0.01, 0.03, 0.08])
    rates = rng.choice([[None], [None, 15], [None, None, 15]])
    # So that replies and corrections wait on the disk too.
    room, share = rng.choice([0, 2**25]), rng.choice([1e9, 1e-9])
    for life in range(TROUBLED_LIVES + 1):
        is_calm, kind = life == TROUBLED_LIVES, rng.choice(disk.KINDS)
        fatal = 0 if is_calm else rng.randint(1, rng.choice([30, 100, 250]))
        device = disk.Disk(run, random.Random(rng.random()), kind, fatal)
        nodes = memory.devices(data, *rates, state=folder / "sites" if seed % 2 else None)
        links = network.Network(nodes, random.Random(rng.random()), rate * (not is_calm), struck)
        try:
            with pytest.MonkeyPatch.context() as patch, device.installed():
                patch.setattr("fedpace.server.storage.arrays.ROOM_BYTES", room)
                patch.setattr("fedpace.server.storage.run_folder.CHECKPOINT_SHARE", share)
                patch.setattr("fedpace.server.storage.run_folder.time", links.clock)
                # The faulty disk is the server's, and would take a node's sync for its own.
                patch.setattr("fedpace.common.node_folder.write_atomically", lambda p, w: w(p))
                live(run, RunRecord(config=config, runtime=Runtime(nodes=len(nodes))), links)
        except (disk.Killed, FedpaceError) as error:
            is_foreseen = not is_calm and any(cause in str(error) for cause in FORESEEN)
            assert is_foreseen or (device.has_struck and kind in disk.DEATHS), error
        struck[kind] += device.has_struck
        if (run / "run.json").exists() and record(run)["status"] == "complete":
            return run, struck
    pytest.fail("It did not finish.")


def _same_nodes(run, data):
    """Secure aggregation's threshold depends on which users share a node."""
    rates = (node["step_rate"] for node in record(run)["nodes"])
    is_secure = record(run)["config"]["privacy"]["secure_aggregation"]
    return memory.devices(data, *rates) if is_secure else None


def live(run, new, links):
    folder = RunFolder(run, None if (run / "run.json").exists() else new)
    with folder, links.clock.installed():
        run_to_end(folder, links, NumpyModel)


@pytest.mark.parametrize("seed", sorted({*seeds("FEDPACE_TEST_FAULTS", 48), *RARE_SEEDS}))
def test_it_resumes_its_ledger_is_true_and_it_replays(toy_data, tmp_path, seed):
    run, struck = suffer(seed, toy_data, tmp_path)
    assert_sound(run)
    config = record(run)["config"]
    is_foreseen = config["stragglers"]["share"] or (
        config["fleet"]["clock"] == "virtual" and (config["fleet"]["devices"])
    )
    if is_foreseen and not any(struck[kind] for kind in network.KINDS):
        settings = random_settings(random.Random(seed), toy_data)
        unbroken = memory.start(tmp_path / "unbroken", settings, _same_nodes(run, toy_data))
        assert timeless(run, "rounds") == timeless(unbroken, "rounds")
    shutil.rmtree(tmp_path)


def test_a_seed_repeats_and_every_fault_strikes(toy_data, tmp_path):
    total = Counter()
    for seed in range(8):
        for name in "ab":
            (tmp_path / f"{name}{seed}").mkdir()
        (first, struck), (second, again) = (
            suffer(seed, toy_data, tmp_path / f"{name}{seed}") for name in "ab"
        )
        assert (struck, table(first, "ledger")) == (again, table(second, "ledger"))
        total += struck
    assert set(total) == {*disk.KINDS, *network.KINDS}
