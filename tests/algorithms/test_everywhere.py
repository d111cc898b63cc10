"""The added parts on real processes, after a crash and in a replay."""

import itertools
import os
import shutil

import pytest

from common.settings import to_config
from fedpace.launch import finish
from fedpace.replay import prepare_replay
from server.record import RunRecord
from server.run_folder import RunFolder
from tests import toy
from tests.helpers import fedpace, record, table
from tests.processes import timeless

MIXES = {
    "private": {"algorithm.name": "fedadam", "privacy.clip": 1, "privacy.noise_multiplier": 1},
    "robust": {"algorithm.name": "fedavgm", "algorithm.aggregate": "median", "stop.patience": 2},
    "own": {"fleet.over_selection": 0.3, "compression.method": "topk"},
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
        patch.setattr("server.run_folder.CHECKPOINT_SHARE", 1e9)
        finish(folder)
    unfinished = [copy for copy in copies if record(copy)["status"] != "complete"]
    assert len({record(copy)["rounds_done"] for copy in unfinished}) >= 3
    for copy in unfinished:
        finish(RunFolder(copy))
        assert_same(copy, run)
    replay = prepare_replay(run, {}, tmp_path / "replay")
    finish(replay.run)
    assert_same(tmp_path / "replay", run)


def test_an_enforced_fleet_is_calibrated_and_replayed(train, toy_data, tmp_path):
    fleet, run = tmp_path / "fleet.csv", tmp_path / "run"
    fleet.write_text("name,user,step_rate,latency\nslow,b,50,0.1\nquick,,1000,0\n")
    settings = {"train__steps": 40, "stragglers__deadline": 0.4, "algorithm__name": "fednova"}
    words = toy.words(toy_data, fleet__file=fleet, fleet__clock="real", **settings)
    fedpace("run", *words, "--on", "cluster", "--nodes", 2, "-o", run)
    slow = [row for row in table(run, "ledger") if row["user"] == "b"]
    assert {row["status"] for row in slow} == {"partial"}
    # A busy machine can only make these slower.
    assert all(int(row["steps_done"]) <= 20 for row in slow)
    assert all(float(row["transfer_seconds"]) >= 0.19 for row in slow)
    assert record(run)["model_sha256"] in fedpace("replay", run).stdout

    fitted = tmp_path / "fitted.csv"
    fedpace("calibrate", run, "-o", fitted)
    assert "exists" in fedpace("calibrate", run, "-o", fitted, code=2).stderr
    predicted = train(toy.settings(toy_data, fleet__file=str(fitted), **settings))
    (device,) = (d for d in record(predicted)["config"]["fleet"]["devices"] if d["user"] == "b")
    rates = [int(row["steps_done"]) / float(row["seconds"]) for row in slow]
    assert min(rates) - 0.01 <= device["step_rate"] <= max(rates) + 0.01
    trip = sum(float(row["transfer_seconds"]) for row in slow) / 3
    assert device["latency"] == pytest.approx(trip / 2, rel=1e-3)
    assert "no times" in fedpace("calibrate", predicted, "-o", tmp_path / "x", code=2).stderr
