import itertools
import json
import os
import shutil
import signal
import subprocess

import h5py
import numpy as np
import pytest

from common.errors import InputError
from common.settings import to_config
from fedpace.launch import finish
from server.checkpoint import Checkpoint
from server.record import RunRecord
from server.run_folder import RunFolder
from tests import toy
from tests.helpers import fedpace, record, unavailable
from tests.processes import timeless, wait_for_round


def assert_same(run, unbroken):
    assert record(run)["status"] == "complete"
    assert record(run)["model_sha256"] == record(unbroken)["model_sha256"]
    for name in ("rounds", "ledger", "users"):
        assert timeless(run, name) == timeless(unbroken, name)


def test_kill_9_then_ctrl_c(processes, toy_data, train, tmp_path):
    settings, run = toy.exacting(toy_data) | {"rounds": 150}, tmp_path / "run"
    first = processes.fedpace("run", *(f"{k}={v}" for k, v in settings.items()), "-o", run)
    wait_for_round(run, 10)
    first.kill()
    first.wait()
    second = processes.fedpace("resume", run)
    wait_for_round(run, 40)
    second.send_signal(signal.SIGINT)
    second.finish(130)
    assert 39 <= record(run)["rounds_done"] < 150
    finish(RunFolder(run))
    assert_same(run, train(settings))
    assert "nothing to resume" in fedpace("resume", run).stdout


@pytest.fixture(scope="module")
def crashes(tmp_path_factory, toy_data):
    """A copy of the folder at each moment that the run touches the disk, and the finished run."""
    root = tmp_path_factory.mktemp("crashes")
    run, copies, numbers = root / "run", [], itertools.count()

    def copying(function):
        def wrapper(*arguments):
            function(*arguments)
            copies.append(shutil.copytree(run, root / str(next(numbers))))

        return wrapper

    settings = toy.settings(toy_data, rounds=2, stragglers__share=0.4, algorithm__name="fedprox")
    folder = RunFolder(run, RunRecord(config=to_config(settings)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", copying(os.fsync))
        patch.setattr(RunFolder, "_append", copying(RunFolder._append))
        finish(folder)
    return copies, run


def test_a_crash_at_any_write(crashes, tmp_path):
    copies, unbroken = crashes
    assert len(copies) > 20
    for copy in copies:
        run = shutil.copytree(copy, tmp_path / copy.name)
        if record(run)["status"] != "complete":
            for name in ("ledger.csv", "rounds.csv"):
                with (run / name).open("ab") as file:
                    file.write('3,"torn é'.encode()[:-1])
            finish(RunFolder(run))
        assert_same(run, unbroken)


@pytest.fixture
def halfway(crashes, tmp_path):
    copy = next(copy for copy in crashes[0] if record(copy)["rounds_done"] == 1)
    return shutil.copytree(copy, tmp_path / "run")


def test_changed_data_is_refused_and_moved_data_is_not(halfway, crashes, tmp_path):
    changed = toy.write(tmp_path / "changed")
    with h5py.File(changed / "train.h5", "r+") as file:
        file["examples/b/x"][3, 1] += 0.001
    before = {path: path.read_bytes() for path in halfway.iterdir()}
    assert "has changed" in fedpace("resume", halfway, "--data", changed, code=2).stderr
    assert {path: path.read_bytes() for path in halfway.iterdir()} == before
    fedpace("resume", halfway, "--data", toy.write(tmp_path / "moved"))
    assert_same(halfway, crashes[1])


def test_a_checkpoint_is_never_unpickled(halfway, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    state = json.dumps({"format": 1, "round": 1, "faulty_rounds": 0})
    np.savez(halfway / "checkpoint.npz", np.array([Trap()]), state=state)
    with pytest.raises(InputError, match="damaged"):
        Checkpoint.read(halfway / "checkpoint.npz")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", '{"format": 2}', "newer format"),
        ("run.json", '{"form', "damaged"),
        ("checkpoint.npz", "PK", "damaged"),
        ("ledger.csv", "round,user\n", "cut short"),
    ],
)
def test_a_damaged_folder_is_named(halfway, name, content, cause):
    (halfway / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        finish(RunFolder(halfway))


def test_a_full_disk(processes, toy_data, train, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-osize=48k", "-", disk]).returncode:
        unavailable("a small file system needs root")
    try:
        words = toy.words(toy_data, rounds=150)
        output = processes.fedpace("run", *words, "-o", disk / "run").finish(1)
        assert "No space left" in output and "fedpace resume" in output
        assert Checkpoint.read(disk / "run/checkpoint.npz").round > 0
        subprocess.run(["mount", "-oremount,size=9m", disk], check=True)
        finish(RunFolder(disk / "run"))
        assert_same(disk / "run", train(toy.settings(toy_data, rounds=150)))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
