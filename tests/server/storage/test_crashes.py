"""Every part that keeps state, after a crash and in a replay."""

import itertools
import os
import shutil

import pytest

from fedpace.common.config.settings import to_config
from fedpace.runs.replay import prepare_replay
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord
from tests.support import toy
from tests.support.helpers import record
from tests.support.memory import finish
from tests.support.processes import timeless

MIXES = {
    "private": {"algorithm.name": "fedadam", "privacy.clip": 1, "privacy.noise_multiplier": 1}
    | {"privacy.noise": "seeded", "fleet.file": None}
    | {"fleet.devices": [{"step_rate": 4, "jitter": 0.5, "dropout": 0.2}]},
    "robust": {"algorithm.name": "fedavgm", "algorithm.aggregate": "median", "stop.patience": 2},
    "own": {"fleet.over_selection": 0.3, "compression.method": "topk"},
    "buffered": {"algorithm.schedule": "fedbuff", "train.clients_per_round": 2}
    | {"compression.method": "topk", "compression.error_feedback": True, "selection.name": "oort"},
    "personal": {"algorithm.personal": "fedper", "eval.finetune_epochs": 1}
    | {"compression.method": "topk", "compression.error_feedback": True},
    "secure": {"algorithm.name": "fedprox", "privacy.secure_aggregation": True}
    | {"measure.dissimilarity": False, "measure.inexactness": False},
    "timed": {"selection.name": "power-of-choice", "train.clients_per_round": 2, "rounds": None}
    | {"fleet.trace": "generated-day-night", "stop.fleet_seconds": 6, "train.lr_decay_rounds": 3},
}


def assert_same(run, other):
    assert timeless(run, "rounds") == timeless(other, "rounds")
    assert timeless(run, "ledger", ["node"]) == timeless(other, "ledger", ["node"])
    for key in ("status", "stopped", "privacy"):
        assert record(run)[key] == record(other)[key]


@pytest.mark.parametrize("mix", ["laden", *MIXES])
def test_a_crash_at_any_write_and_a_replay(toy_data, tmp_path, feddyn, mix):
    settings = toy.laden(toy_data) | {"model.name": None, "eval.every": 1}
    if mix != "laden":
        others = ("algorithm.", "compression.")
        settings = {key: value for key, value in settings.items() if not key.startswith(others)}
        settings |= {"algorithm.name": feddyn} | MIXES[mix]
    run, copies, numbers, fsync = tmp_path / "run", [], itertools.count(), os.fsync

    def copying(descriptor):
        fsync(descriptor)
        copies.append(shutil.copytree(run, tmp_path / str(next(numbers))))

    folder = RunFolder(run, RunRecord(config=to_config(settings)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", copying)
        patch.setattr("fedpace.server.storage.run_folder.CHECKPOINT_SHARE", 1e9)
        finish(folder)
    unfinished = [copy for copy in copies if record(copy)["status"] != "complete"]
    assert len({record(copy)["rounds_done"] for copy in unfinished}) >= 3
    for copy in unfinished:
        finish(RunFolder(copy))
        assert_same(copy, run)
    replay = prepare_replay(run, {}, tmp_path / "replay")
    finish(replay.run)
    assert_same(tmp_path / "replay", run)
