import itertools
import json
import os
import shutil

import h5py
import numpy as np
import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord
from tests.support import memory, toy
from tests.support.helpers import ROOT, command, record
from tests.support.memory import finish
from tests.support.processes import assert_same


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

    settings = toy.settings(toy_data, rounds=2, stragglers__share=0.4, algorithm__name="scaffold")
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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_changed_data_is_refused_and_moved_data_is_not(halfway, crashes, tmp_path, monkeypatch):
    monkeypatch.setattr("fedpace.runs.launch.finish", lambda run, *_: finish(run))
    changed = toy.write(tmp_path / "changed")
    with h5py.File(changed / "train.h5", "r+") as file:
        file["examples/b/x"][3, 1] += 0.001
    before = contents(halfway)
    assert "has changed" in command("resume", halfway, "--data", changed, code=2).stderr
    assert contents(halfway) == before
    command("resume", halfway, "--data", toy.write(tmp_path / "moved"))
    assert_same(halfway, crashes[1])


def test_a_checkpoint_is_never_unpickled(halfway, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    state = json.dumps({"format": 1, "round": 1, "faulty_rounds": 0})
    np.savez(halfway / "checkpoint.npz", np.array([Trap()]), state=state)
    with pytest.raises(InputError, match="damaged"):
        checkpoint.read(halfway / "checkpoint.npz")
    assert not (tmp_path / "sprung").exists()


def without_line(index):
    def damage(content):
        lines = content.splitlines(keepends=True)
        del lines[index]
        return b"".join(lines)

    return damage


@pytest.fixture
def at_round_2(toy_data, tmp_path):
    """Of 3."""

    def interrupt(transport, node, request, response):
        if getattr(request.content, "round", 0) == 3:
            raise KeyboardInterrupt

    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        memory.start(run, toy.settings(toy_data, algorithm__name="scaffold"), None, interrupt)
    return run


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("run.json", lambda _: b'{"format": 99}', "newer format"),
        ("run.json", lambda text: text[:50], "damaged"),
        ("run.json", lambda _: b"[" * 100_000, "damaged"),
        ("checkpoint.npz", lambda _: b"PK", "damaged"),
        ("ledger.csv", lambda _: b"round,user\n", "cut short"),
        ("ledger.csv", without_line(-1), "has 9 rows up to round 2, and the run wrote 10"),
        ("ledger.csv", without_line(2), "has 9 rows"),
        ("ledger.csv", lambda text: text[: text.rindex(b",0.")], "row 11, which is cut short"),
        ("rounds.csv", without_line(1), "has round 2 where round 1 belongs"),
        ("user-states/*", lambda array: array[:-4], "damaged or cut short"),
        ("user-states/*", lambda array: array[:40], "damaged or cut short"),
        ("user-states/*", lambda _: b"", "damaged or cut short"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_changed(at_round_2, pattern, damage, cause):
    file = next(at_round_2.glob(pattern))
    file.write_bytes(damage(file.read_bytes()))
    before = contents(at_round_2)
    with pytest.raises(InputError, match=f"{file.name} .*{cause}"):
        finish(RunFolder(at_round_2))
    assert contents(at_round_2) == before


def test_another_runs_checkpoint_is_refused(at_round_2, quick, toy_data):
    other = quick(toy.settings(toy_data, rounds=2, seed=1))
    shutil.copy(other / "checkpoint.npz", at_round_2)
    with pytest.raises(InputError, match="is not the model that rounds"):
        finish(RunFolder(at_round_2))


def test_a_cut_ledger_of_the_first_release_is_noticed_too(tmp_path):
    released = ROOT / "tests/fixtures/format-1"
    run = shutil.copytree(released / "fedprox/interrupted", tmp_path / "run")
    (run / "ledger.csv").write_bytes(without_line(-1)((run / "ledger.csv").read_bytes()))
    said = command("resume", run, "--data", released / "data", code=2).stderr
    assert "has 5 rows up to round 2, and the run wrote 6" in said


@pytest.mark.parametrize("reader", ["report", "replay"])
def test_no_reader_takes_a_cut_ledger_for_whole(at_round_2, reader):
    ledger = at_round_2 / "ledger.csv"
    ledger.write_bytes(without_line(-1)(ledger.read_bytes()))
    assert "the run wrote 10" in command(reader, at_round_2, code=2).stderr


def test_a_run_goes_on_only_with_its_own_engine(at_round_2):
    said = command("resume", at_round_2, code=2).stderr
    assert "trains with numpy (numerics version 6), and the node local with tensorflow" in said


def test_a_killed_writers_draft_is_cleared_away(at_round_2):
    (draft := at_round_2 / ".draft-123-checkpoint.npz").touch()
    finish(RunFolder(at_round_2))
    assert not draft.exists()
