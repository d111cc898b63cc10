"""Whatever goes wrong in a user's file is a quick error that names the file."""

import pytest

from fedpace.client.engines.registry import keras_engine
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.plugins import Plugin, short_name
from tests.support import memory, toy
from tests.support.helpers import command, fedpace, record, table

ARGPARSE = "import argparse\nargparse.ArgumentParser().parse_args()\n"
MODEL = """
import sys, keras
class Layer(keras.layers.Layer):
    def call(self, x, training=False):
        {call}
        return x
    def get_config(self):
        {config}
        return super().get_config()
def build(shape, classes):
    {build}
    return keras.Sequential([keras.Input(shape), Layer(), keras.layers.Dense(classes)])
"""


def test_names():
    code = Plugin.named("c:/a.py:b/my model.py:build")
    assert (str(code.file), code.member) == ("c:/a.py:b/my model.py", "build")
    assert [Plugin.named(name) for name in ("cnn", "a.txt:b", None)] == [None] * 3
    assert [short_name(name) for name in ("fedavg", "a/b.py:Mine")] == ["fedavg", "Mine"]


def test_a_model_file_that_parses_arguments(toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fedpace", "run"])
    (file := tmp_path / "mine.py").write_text(ARGPARSE)
    words = toy.words(toy_data, model__name=f"{file}:build")
    said = command("run", *words, "-o", tmp_path / "run", code=2).stderr
    assert f"{file}:build fails when it is imported, at line 2: it calls sys.exit(2)" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("place", "code", "cause"),
    [
        ("build", "sys.exit()", "at line 11: it calls sys.exit(None)"),
        ("build", "raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("build", "open('/no/such/weights')", "FileNotFoundError"),
        ("call", "training and sys.exit(0)", "sys.exit(0)"),
        ("config", "raise GeneratorExit", "GeneratorExit"),
    ],
)
def test_whatever_a_model_raises(toy_data, tmp_path, place, code, cause):
    parts = dict.fromkeys(["build", "call", "config"], "pass") | {place: code}
    (file := tmp_path / "mine.py").write_text(MODEL.format(**parts))
    words = toy.words(toy_data, model__name=f"{file}:build", nodes__timeout=60)
    said = command("run", *words, "-o", tmp_path / "run", code=2).stderr
    assert f"The model {file}:build" in said and cause in said


def test_a_model_that_fails_in_mid_run_is_named_in_the_ledger(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPWIRE", str(tmp_path / "tripwire"))
    name = toy.model("tripwire")

    def meddle(transport, node, question, answer):
        if getattr(question.content, "round", 0) == 1:
            (tmp_path / "tripwire").touch()

    nodes = [memory.node(toy_data, engine=keras_engine, custom_model=name)]
    settings = toy.settings(toy_data, model__name=name, rounds=1)
    run = memory.start(tmp_path / "run", settings, nodes, meddle, model=KerasModel)
    _, *lost = table(run, "ledger")
    assert [name in row["note"] and "tripped" in row["note"] for row in lost] == [True] * 4


@pytest.fixture
def run_mine(toy_data, tmp_path, tmp_path_factory):
    def run(body, **keys):
        head = "import sys, fedpace\n\nclass Mine(fedpace.AlgorithmPart):\n"
        (tmp_path / "mine.py").write_text(head + "".join(f"    {line}\n" for line in body))
        settings = toy.settings(toy_data, algorithm__name=f"{tmp_path}/mine.py:Mine", **keys)
        return memory.start(tmp_path_factory.mktemp("run"), settings)

    return run


STEP = "def step(self, change): return change"


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        (["def stpe(self, change): return change"], InputError, "none of the hooks.*mean step"),
        (["def step(self, change) return"], InputError, "SyntaxError"),
        (["sys.exit(0)"], InputError, "imported, at line 4: it calls sys.exit"),
        ([STEP, "def __init__(self): sys.exit(0)"], InputError, "cannot be made, at line 5"),
        ([STEP, "lr = property(lambda self: 1)"], RunError, "'lr' .* has no setter"),
        (["def step(self, change): sys.exit(0)"], RunError, "Mine.step fails.*sys.exit"),
        (["def step(self, change): return 1 / 0"], RunError, "Mine.step fails, at line 4: Zero"),
        (["def step(self, change): open('/no/such')"], RunError, "Mine.step fails.*FileNotFound"),
        (["def step(self, change): return change[:2]"], RunError, "a vector of 15 values"),
        (["def step(self, change): return change.astype(str)"], RunError, "a vector of 15"),
        (["def mu(self, mu): self.state['a'] = {}; return mu"], RunError, "no array or number"),
        (["def mu(self, mu): self.state['a'] = [1, [2]]; return mu"], RunError, "cannot be saved"),
    ],
)
def test_whatever_an_algorithm_does_wrong(run_mine, body, error, cause):
    with pytest.raises(error, match=f"mine.py:Mine.*{cause}"):
        run_mine(body)


def test_an_algorithm_file_that_exits_fails_the_command(toy_data, tmp_path):
    (file := tmp_path / "mine.py").write_text("import sys\nsys.exit(0)\n")
    words = toy.words(toy_data, algorithm__name=f"{file}:Mine")
    assert str(file) in fedpace("run", *words, "-o", tmp_path / "run", code=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "meant"), [("contributions", "contribution"), ("Correction", "correction")]
)
def test_a_misspelt_hook_is_refused_with_the_nearest(run_mine, name, meant):
    with pytest.raises(InputError, match=f"Mine.{name} is no hook.* Did you mean {meant}"):
        run_mine([STEP, f"def {name}(self, *given): return super().{name}(*given)"])


def test_helpers_are_no_misspellings_and_an_unread_option_is(run_mine):
    body = [
        "def steps(self): return self.config.algorithm.options.get('alpha', 1)",
        "def step(self, change): return change * self.steps()",
        "def _spare(self): pass",
    ]
    assert record(run_mine(body, algorithm__options__alpha=1))["notes"] == []
    with pytest.raises(InputError, match=r"algorithm\.options\.alpah is set"):
        run_mine(body, algorithm__options__alpah=2)
    body[0] = "def steps(self): return sum(self.config.algorithm.options.values())"
    (warning,) = record(run_mine(body, algorithm__options__alpah=1))["notes"]
    assert warning.startswith("algorithm.options.alpah is set")
