import subprocess
import sys

import pytest

import fedpace
from tests.support import toy
from tests.support.handmade import HandmadeStudy
from tests.support.helpers import FEDPACE, command
from tests.support.processes import free_port


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--nodez 2", "--nodes"),
        ("train.lr=-1", "train.lr"),
        ("data.path=nowhere", "does not exist"),
        ("data.path=cut", "cannot read train.h5"),
        ("model.name=cnn --on cluster", "does not fit"),
        ("--nodes 2", "needs --on cluster"),
        ("--on cluster --slow-nodes 1", "go together"),
        ("--on cluster --nodes 1 --slow-nodes 2 --step-rate 5", "more than"),
    ],
)
def test_the_command_refuses_briefly_and_leaves_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    file = toy.write(tmp_path / "cut") / "train.h5"
    file.write_bytes(file.read_bytes()[:3000])
    refusal = command("run", *arguments.split(), "-o", "run", code=2).stderr
    assert cause in refusal and len(refusal.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten(reference_run):
    before = {path: path.read_bytes() for path in reference_run.iterdir()}
    assert "already holds a run" in command("run", "-o", reference_run, code=2).stderr
    assert {path: path.read_bytes() for path in reference_run.iterdir()} == before


def test_help_shows_brackets_as_they_are():
    text = command("run", "--help").stdout
    assert "[CONFIG.toml]" in text and "[default: local]" in text and "\\[" not in text


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        ("--help", ["numpy", "pydantic"]),
        ("health --server 127.0.0.1:{port}", ["numpy", "pydantic"]),
        ("run lr=1 -o run", ["pyarrow"]),
        ("inspect data", []),
    ],
)
def test_quick_commands_load_neither_tensorflow_nor_flower(tmp_path, arguments, unneeded):
    toy.write(tmp_path / "data")
    line = [
        sys.executable,
        "-X",
        "importtime",
        FEDPACE,
        *arguments.format(port=free_port()).split(),
    ]
    report = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=60).stderr
    modules = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in modules and not {"tensorflow", "keras", "flwr", "loky", *unneeded} & modules


def test_control_codes_in_names_never_reach_a_terminal(tmp_path):
    name = "a\x1b[2J\x9b\u202eb"
    study = HandmadeStudy(tmp_path / "study", title=name)
    study.add_arm(name, [0.5, 0.6])
    study.add_arm("other", [0.1, 0.2])
    (tmp_path / "study.toml").write_text('[arms."a\\u001b[2J\\u009b\\u202eb"]')
    loaded = fedpace.load(study.folder)
    for text in (
        command("report", study.folder).stdout,
        command("study", tmp_path / "study.toml", "-o", tmp_path / "out", "--dry-run").stdout,
        command("run", f"{name}=1", "-o", tmp_path / "run", code=2).stderr,
        repr(loaded),
        repr(loaded.summary),
        loaded.verdict,
    ):
        assert r"a\x1b[2J\x9b\u202eb" in text and not {"\x1b", "\x9b", "\u202e"} & set(text)


def test_a_deeply_nested_study_record_is_called_damaged(tmp_path):
    (tmp_path / "study.json").write_text('{"format": 1, "runs": ' + "[" * 100_000)
    assert "study.json is damaged" in command("report", tmp_path, code=2).stderr
