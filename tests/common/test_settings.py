import tomllib

import pytest

import fedpace
from fedpace.common.config import Config, settings
from fedpace.common.config.key_rules import KEY_RULES
from fedpace.common.errors import InputError
from tests.support.helpers import ROOT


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
        (b"a = " + b"[" * 5000 + b"]" * 5000, "nested more than 20 deep"),
        (b"a = " + b"{a = " * 100 + b"1" + b"}" * 100, "nested more than 20 deep"),
        (b"[" + b"a." * 1500 + b"a]", "nested more than 20 deep"),
        (b"[train", "not valid TOML"),
        (b"a." * 20_000 + b"a = 1", "nested more than 20 deep"),
        (b"a = '\x81\x00\x8d'", "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files(tmp_path, content, cause):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        config(tmp_path / "c.toml")


def test_every_key_is_declared_to_flower_and_documented():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    # Flower's values cannot be lists, so a fleet comes to it as fleet.file.
    assert set(settings.KEYS) - settings.flatten(declared).keys() == {"fleet.devices"}
    manual = (ROOT / "docs/reference/keys.md").read_text()
    assert [key for key in settings.KEYS if f"| `{key}` |" not in manual] == []


def test_every_key_says_what_it_means_for_replay_resume_and_privacy():
    tables = Config.model_fields.items()
    keys = {name for name, field in tables if field.annotation is int}
    keys |= {f"{n}.{key}" for n, f in tables if n not in keys for key in f.annotation.model_fields}
    assert KEY_RULES.keys() == keys >= set(settings.KEYS)


def test_settings_from_python_that_hold_themselves_are_refused(tmp_path):
    endless = {}
    endless["train"] = endless
    with pytest.raises(InputError, match="nested"):
        fedpace.run(endless, out=tmp_path)
    with pytest.raises(InputError, match="nested"):
        fedpace.FedAvg(**endless)
