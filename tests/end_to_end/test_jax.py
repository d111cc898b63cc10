"""The JAX engine, in processes of its own."""

import json
import sys

import numpy as np
import pytest

from fedpace.common.config.algorithm import PRESETS, SUBMODEL_RULES
from tests.support import toy
from tests.support.helpers import ROOT, command, record, table

TESTS, MARKER = ROOT / "tests", "also_on_jax"
# Each of these has tests with that marker.
FOLDERS = "end_to_end", "own_models", "server/algorithms", "server/secure", "server/selection"


@pytest.fixture
def unoptimised(monkeypatch):
    """Turn off XLA's optimisations, which on tiny models take far longer than they save."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.mark.usefixtures("unoptimised")
def test_the_tests_for_jax(processes):
    """Run tests/on_jax and the marked tests. Other files may need TensorFlow to be imported."""
    marked = [path for path in TESTS.rglob("test_*.py") if f"mark.{MARKER}" in path.read_text()]
    selection = "-m", MARKER, "-k", "not quick", TESTS / "on_jax", *sorted(marked)
    arguments = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection
    assert "passed" in processes.start(*arguments, env={"FEDPACE_TEST_ENGINE": "jax"}).finish()
    unmarked = [name for name in FOLDERS if not any(TESTS / name in p.parents for p in marked)]
    assert not unmarked, f"no test there is marked {MARKER}"


@pytest.mark.usefixtures("unoptimised")
def test_every_algorithm_against_the_tensorflow_engine(train, toy_data, tmp_path, monkeypatch):
    settings = toy.settings(toy_data, model__name=toy.model("convolving"), stragglers__share=0.5)
    # The two backends draw other initial weights from one seed.
    settings["model.weights"] = str(train(settings | {"rounds": 0}))
    # The model has no BatchNorm, and sub-models have no lanes and a test of their own.
    names = [name for name in PRESETS if name not in ("fedbn", *SUBMODEL_RULES)]
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(f"study.seeds = 1\ngrid.algorithm.name = {json.dumps(names)}")
    words = [f"{key}={value}" for key, value in settings.items()]
    monkeypatch.setattr("fedpace.cli.studies.report", lambda _: None)
    command("study", file, *words, "train.engine=jax", "train.lanes=3", "-o", out, "--jobs", 1)
    runs = {record(run)["config"]["algorithm"]["name"]: run for run in out.glob("*-seed0-*")}
    for name in names:
        steps = {"train.batch_size": "full"} if name == "fedsgd" else {}
        ours, theirs = runs[name], train(settings | steps | {"algorithm.name": name})
        assert record(ours)["engine"]["name"] == "jax"
        with np.load(ours / "checkpoint.npz") as a, np.load(theirs / "checkpoint.npz") as b:
            for key in (f"arr_{index}" for index in range(4)):
                np.testing.assert_allclose(a[key], b[key], atol=2e-5, err_msg=name)


def test_a_cluster_gives_the_bytes_of_one_process(processes, toy_data, tmp_path):
    keys = {"model__name": toy.model("dropout"), "algorithm__name": "scaffold"}
    words = toy.words(toy_data, train__engine="jax", train__lanes=2, stragglers__share=0.5, **keys)
    run = tmp_path / "run"
    processes.fedpace("run", *words, "--on", "cluster", "--nodes", 1, "-o", run).finish()
    assert {row["node"] for row in table(run, "ledger")} == {"node-1"}
    assert record(run)["model_sha256"] in processes.fedpace("replay", run).finish()


def test_flowers_simulation_refuses_it_with_the_reason(toy_data, tmp_path):
    words, run = toy.words(toy_data, train__engine="jax"), tmp_path / "run"
    said = command("run", *words, "--on", "simulation", "-o", run, code=2).stderr
    assert "loads TensorFlow in its workers" in said and not run.exists()
