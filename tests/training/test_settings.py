import subprocess
import sys
import tomllib

import pytest

from common import settings
from common.errors import InputError
from tests import toy
from tests.helpers import FEDPACE, ROOT, fedpace


def config(*arguments):
    return settings.to_config(settings.from_arguments(list(map(str, arguments))))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("algoritm.mu=1", "Did you mean algorithm.mu"),
        ("lr=1", "Did you mean train.lr"),
        ("train.mu=1", "Did you mean algorithm.mu"),
        ("train.lr=0", "train.lr = '0' should be greater than 0"),
        ("train.lr=0,1", "train.lr = '0,1' should be a valid number"),
        ("train.lr=nan", "train.lr = 'nan' should be a finite number"),
        ("rounds=2.5", "rounds = '2.5' should be a valid integer"),
        ("stragglers.share=50", "less than or equal to 1"),
        ("train.batch_size=0", "train.batch_size = '0' should be greater"),
        ("algorithm.name=fedfoo", "is no built-in algorithm. Did you mean fed"),
        ("model.name=cn", "Did you mean cnn"),
        ("train.epochs=2 train.steps=3", "both set"),
        ("stragglers.share=0.5 stragglers.deadline=1", "Keep one"),
        ("stragglers.share=0.5 stragglers.unit=epoch train.steps=4", "needs train.epochs"),
        ("rounds=1 seed", "Expected KEY=VALUE"),
        ("absent.toml", "Cannot read absent.toml"),
    ],
)
def test_mistakes_name_their_cause(words, cause):
    with pytest.raises(InputError, match=cause):
        config(*words.split())


def test_presets_are_only_defaults():
    assert str(config().algorithm) == "fedavg (mu 0, drop partial work, weighting samples)"
    fedprox = config("algorithm.name=FedProx", "algorithm.mu=0").algorithm
    assert (fedprox.name, fedprox.mu, fedprox.partial_work) == ("fedprox", 0, "keep")


def test_a_file_from_windows_with_overrides(tmp_path):
    file = tmp_path / "a=b.toml"
    text = 'seed = 3\n[data]\npath = "my data"\n[train]\nepochs = 2\nlr = 1\n'
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    read = config(file, "train.steps=7", "seed=", 'algorithm.name="fedprox"')
    assert (read.seed, read.train.epochs, read.train.steps, read.train.lr) == (0, None, 7, 1)
    assert (read.data.path, read.algorithm.name) == (str(tmp_path / "my data"), "fedprox")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"rounds = true", "true or false"),
        (b"[train", "not valid TOML"),
        ("é".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files(tmp_path, content, cause):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        config(tmp_path / "c.toml")


def test_every_key_is_declared_to_flower_and_documented():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    # Flower's values cannot be lists, so a fleet comes to it as fleet.file.
    assert set(settings.KEYS) - settings.flatten(declared).keys() == {"fleet.devices"}
    manual = (ROOT / "docs/settings.md").read_text()
    assert [key for key in settings.KEYS if f"`{key}`" not in manual] == []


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
def test_the_command_refuses_briefly_and_leaves_nothing(tmp_path, arguments, cause):
    file = toy.write(tmp_path / "cut") / "train.h5"
    file.write_bytes(file.read_bytes()[:3000])
    refusal = fedpace("run", *arguments.split(), "-o", "run", code=2, cwd=tmp_path).stderr
    assert cause in refusal and len(refusal.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten(reference_run):
    before = {path: path.read_bytes() for path in reference_run.iterdir()}
    assert "already holds a run" in fedpace("run", "-o", reference_run, code=2).stderr
    assert {path: path.read_bytes() for path in reference_run.iterdir()} == before


def test_help_shows_brackets_as_they_are():
    text = fedpace("run", "--help").stdout
    assert "[CONFIG.toml]" in text and "[default: local]" in text and "\\[" not in text


@pytest.mark.parametrize("arguments", ["--help", "run lr=1 -o run", "inspect data"])
def test_quick_commands_load_neither_tensorflow_nor_flower(tmp_path, arguments):
    toy.write(tmp_path / "data")
    command = [sys.executable, "-X", "importtime", FEDPACE, *arguments.split()]
    report = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, timeout=60
    ).stderr
    modules = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in modules and not {"tensorflow", "keras", "flwr"} & modules
