"""`--on local`: equal runs give equal bytes, also if killed, interrupted or out of disk."""

import os
import signal
import subprocess

import pytest

from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from tests.support import toy
from tests.support.helpers import command, record, unavailable
from tests.support.memory import finish
from tests.support.processes import assert_same, timeless, wait_for_round


def test_two_threads_give_the_bytes_of_one(train, toy_data, reference_run):
    run = train(toy.exacting(toy_data), threads=2)
    assert timeless(run, "rounds") == timeless(reference_run, "rounds")


def test_fedprox_without_mu_or_stragglers_is_fedavg(train, toy_data):
    def digest(**algorithm):
        settings = toy.settings(toy_data, model__name=toy.model("stateful"), **algorithm)
        return record(train(settings))["model_sha256"]

    fedavg = digest(algorithm__name="fedavg")
    assert digest(algorithm__name="fedprox", algorithm__mu=0) == fedavg
    assert digest(algorithm__name="fedprox") != fedavg
    assert digest(algorithm__name="fedavg", seed=1) != fedavg


def test_a_missing_gpu_is_an_error_and_no_quiet_run_on_the_cpu(processes, toy_data, tmp_path):
    arguments = "run", *toy.words(toy_data, train__device="gpu"), "-o", tmp_path / "run"
    said = processes.fedpace(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}).finish(2)
    assert "TensorFlow sees none" in said and "TensorFlow said: " in said


def test_kill_9(processes, toy_data, train, tmp_path):
    settings, run = toy.exacting(toy_data) | {"rounds": 40}, tmp_path / "run"
    first = processes.fedpace("run", *(f"{k}={v}" for k, v in settings.items()), "-o", run)
    wait_for_round(run, 10)
    first.kill()
    first.wait()
    assert record(run)["status"] == "running"
    command("resume", run)
    assert_same(run, train(settings))
    assert "nothing to resume" in command("resume", run).stdout


@pytest.mark.usefixtures("without_keras")
def test_ctrl_c(processes, toy_data, quick, tmp_path):
    keys, run = {"rounds": 300, "algorithm__name": "fedadam"}, tmp_path / "run"
    process = processes.fedpace("run", *toy.words(toy_data, **keys), "-o", run)
    wait_for_round(run, 40)
    process.send_signal(signal.SIGINT)
    process.finish(130)
    assert 39 <= record(run)["rounds_done"] < 300
    assert_same(finish(RunFolder(run)), quick(toy.settings(toy_data, **keys)))


@pytest.mark.usefixtures("without_keras")
def test_a_full_disk(processes, toy_data, quick, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-osize=48k", "-", disk]).returncode:
        unavailable("a small file system needs root")
    try:
        words = toy.words(toy_data, rounds=150)
        output = processes.fedpace("run", *words, "-o", disk / "run").finish(1)
        assert "No space left" in output and "fedpace resume" in output
        assert checkpoint.read(disk / "run/checkpoint.npz").round > 0
        subprocess.run(["mount", "-oremount,size=9m", disk], check=True)
        finish(RunFolder(disk / "run"))
        assert_same(disk / "run", quick(toy.settings(toy_data, rounds=150)))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
