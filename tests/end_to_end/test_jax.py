"""The JAX engine, in processes of its own."""

import json
import sys

import numpy as np

from fedpace.common.config.algorithm import PRESETS
from tests.support import toy
from tests.support.helpers import ROOT, command, record, table

# FEDPACE_TEST_ENGINE=jax runs the whole zoo, which takes minutes.
ZOO = "focal", "constraints"
SUITE = [
    "on_jax",
    "server/algorithms/test_algorithms.py",
    "end_to_end/test_arithmetic.py::test_rounds_over_unequal_users",
    "end_to_end/test_arithmetic.py::test_batchnorm_sees_no_padding",
    "end_to_end/test_arithmetic.py::test_the_tables_describe_the_saved_model",
    *(f"own_models/test_as_fit.py::test_the_zoo[{name}]" for name in ZOO),
    "server/algorithms/test_personal.py::test_ditto_pulls_a_second_model_to_the_global_one",
    "server/secure/test_protocol.py::test_it_is_the_plain_mean",
    "server/selection/test_selectors.py::test_a_selector_is_told_the_losses_of_kept_work",
    "own_models/test_objectives.py::test_the_manuals",
    "own_models/test_as_fit.py::test_adam[constraints-changes0-options0]",
    "own_models/test_as_fit.py::test_the_compiled_optimiser[adamw]",
    "own_models/test_as_fit.py::test_sample_and_class_weights[regularisers-True-1,0,3]",
]


def test_against_numpy_and_keras_fit(processes):
    pytest = sys.executable, "-m", "pytest", "-q", "-k", "not quick", "-p", "no:cacheprovider"
    environment = {"FEDPACE_TEST_ENGINE": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    assert (
        "passed" in processes.start(*pytest, *SUITE, cwd=ROOT / "tests", env=environment).finish()
    )


def test_every_algorithm_against_the_tensorflow_engine(train, toy_data, tmp_path):
    settings = toy.settings(toy_data, model__name=toy.model("convolving"), stragglers__share=0.5)
    # The two backends draw other initial weights from one seed.
    settings["model.weights"] = str(train(settings | {"rounds": 0}))
    # The model has no BatchNorm.
    names = [name for name in PRESETS if name != "fedbn"]
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(f"study.seeds = 1\ngrid.algorithm.name = {json.dumps(names)}")
    words = [f"{key}={value}" for key, value in settings.items()]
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
