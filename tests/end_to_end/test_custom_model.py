"""The manual's page on custom models, and what only real processes can show of them."""

import json
import shlex
import urllib.request
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from fedpace.runs.worker import execute
from fedpace.runs.worker_pool import WorkerPool
from tests.support import toy, zoo
from tests.support.helpers import FEDPACE, command, examples, record, saved_weights, table
from tests.support.processes import free_port, wait_for

LOADING = """
from pathlib import Path
import keras, numpy as np

def build(shape, classes):
    start = keras.initializers.Constant(np.load(Path(__file__).with_name("start.npy")))
    dense = keras.layers.Dense(classes, bias_initializer=start)
    return keras.Sequential([keras.Input(shape), dense])
"""


def test_the_page_and_a_real_tensorboard(processes, default_install, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = free_port()
    flags = "--logdir=runs", "--host=127.0.0.1", f"--port={port}", "--reload_interval=1"
    tensorboard = Path(FEDPACE).with_name("tensorboard")
    processes.start(tensorboard, *flags, "--load_fast=false", env=default_install)
    Path("my_model.py").write_text(examples("how-to/own-model.md", "python")[0])
    for line in examples("how-to/own-model.md", "sh")[0].replace("\\\n", "").splitlines():
        command(*shlex.split(line)[1:])
    base, tuned = (table(tmp_path / "runs" / name, "rounds") for name in ("base", "tuned"))
    assert record(tmp_path / "runs/base")["notes"] == record(tmp_path / "runs/tuned")["notes"] == []
    assert int(base[0]["bytes_up"]) - int(tuned[0]["bytes_up"]) == 10 * 4 * (60 * 64 - 2 * 124)

    def shown():
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=base&tag=test/top_3"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(url, timeout=10) as reply:
            return {step: value for _, step, value in json.load(reply)}
        return {}

    wait_for(lambda: 5 in shown())
    for round_number in (1, 5):
        assert shown()[round_number] == pytest.approx(float(base[round_number - 1]["test_top_3"]))


def test_a_study_goes_on_and_notices_what_the_model_loads(tmp_path, toy_data):
    (tmp_path / "model.py").write_text(LOADING)
    (file := tmp_path / "study.toml").write_text('study.seeds = 1\nmodel.name = "model.py:build"')

    def study(start, *words):
        np.save(tmp_path / "start.npy", start)
        arguments = *toy.words(toy_data), *words, "-o", tmp_path / "out"
        return command("study", file, *arguments, "--jobs", 1).stderr

    def study_in_this_process(start):
        with patch.object(WorkerPool, "work", lambda _, jobs, *__: [(j, execute(j)) for j in jobs]):
            return study(start)

    study_in_this_process(1.0)
    assert "1 go on from runs with fewer rounds" in study(1.0, "rounds=5", "log.tensorboard=true")
    short, long = sorted(tmp_path.glob("out/*-seed0-*"), key=lambda run: record(run)["rounds_done"])
    assert table(long, "rounds")[1] == table(short, "rounds")[1]
    assert len(table(long, "rounds")) == 5 and list(long.glob("events.out.tfevents.*"))
    assert "1 of 1 runs to do.\n" in study_in_this_process(2.0)
    assert len({record(run)["initial_sha256"] for run in tmp_path.glob("out/*-seed0-*")}) == 2


def test_a_loss_that_branches_never_runs_out_of_threads(processes, tmp_path):
    zoo.write(tmp_path / "data", "two", sizes=[12] * 8)
    words = toy.words(tmp_path / "data", model__name=zoo.name("hinge"), eval__every=1, rounds=10)
    arguments = "run", *words, "--threads", 4, "-o", tmp_path / "run"
    processes.fedpace(*arguments, env={"TF_NUM_INTEROP_THREADS": 1}).finish(seconds=120)
    assert record(tmp_path / "run")["status"] == "complete"


def test_tensorflows_softmax_trains_like_logits_and_its_model_loads(train, toy_data):
    plain = train(toy.settings(toy_data))
    custom = train(toy.settings(toy_data, model__name=toy.model("tensorflows_softmax")))
    for ours, theirs in zip(saved_weights(custom), saved_weights(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
