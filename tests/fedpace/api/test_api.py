"""The Python API, by the manual's own examples."""

import subprocess
import sys

import pytest

import fedpace
from fedpace.runs.starts import InitialWeights
from fedpace.runs.worker import execute
from fedpace.runs.worker_pool import WorkerPool
from fedpace.studies.design import Design
from fedpace.studies.plan import Plan
from tests.support import toy
from tests.support.helpers import examples, record, table


@pytest.mark.usefixtures("without_keras")
def test_the_manuals_examples_run_as_one_script(tmp_path):
    (tmp_path / "script.py").write_text("\n".join(examples("how-to/python.md", "python")))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    run, study = fedpace.load(tmp_path / "runs/first"), fedpace.load(tmp_path / "studies/mix")
    assert run.accuracy == float(table(run.path, "rounds")[-1]["test_accuracy"])
    assert run.model_sha256 == record(run.path)["model_sha256"]
    assert len(run.ledger) == len(table(run.path, "ledger"))
    assert list(run.ledger.to_pandas()["steps_done"]) == run.ledger["steps_done"]
    assert study.verdict in done.stdout
    assert set(study.runs["status"]) == {"complete"}
    assert len(list(study.path.glob("data/*"))) == len(study.scenarios) == 2
    assert (tmp_path / "accuracy.pdf").read_bytes().startswith(b"%PDF")


def test_the_manuals_study_file_is_sound(tmp_path):
    (tmp_path / "study.toml").write_text(examples("how-to/studies.md", "toml")[0])
    (tmp_path / "leaf/data/femnist").mkdir(parents=True)
    design = Design.read(tmp_path / "study.toml")
    assert (
        len(Plan(design, {}, tmp_path / "out", InitialWeights(WorkerPool(1))).configs)
        == 2 * 2 * (1 + 3) * 3
    )


def test_mistakes_are_input_errors_and_harm_no_run(reference_run, toy_data, tmp_path):
    with pytest.raises(fedpace.InputError, match="rounds"):
        fedpace.run({"round": 3}, out=tmp_path / "run")
    with pytest.raises(fedpace.InputError, match="already holds a run"):
        fedpace.run(toy.exacting(toy_data), out=reference_run)
    with pytest.raises(fedpace.InputError, match="other settings"):
        fedpace.run(toy.settings(toy_data), out=reference_run, resume=True)


def test_a_finished_run_of_a_custom_model_is_loaded(reference_run, toy_data, monkeypatch):
    checked = []

    def work_in_this_process(_, jobs):
        checked.extend((job, execute(job)) for job in jobs)
        return checked

    monkeypatch.setattr(WorkerPool, "work", work_in_this_process)
    again = fedpace.run(toy.exacting(toy_data), out=reference_run, resume=True)
    assert again.model_sha256 == record(reference_run)["model_sha256"]
    ((_, result),) = checked
    assert result.initial_sha256 == record(reference_run)["initial_sha256"]


def test_a_run_of_the_default_model_counts_as_the_same_settings(quick, toy_data):
    run = quick(toy.settings(toy_data))
    again = fedpace.run(toy.settings(toy_data, nodes__wait=5), out=run, resume=True)
    assert again.model_sha256 == record(run)["model_sha256"]


def test_predict_hides_no_gpu_from_the_rest_of_a_program(reference_run, processes):
    script = """
import os, sys, fedpace, numpy
run = fedpace.load(sys.argv[1])
before, seen = dict(os.environ), []
# CUDA reads the variable once, when TensorFlow first looks for devices.
sys.addaudithook(lambda event, arguments: event == "os.putenv" and seen.append(arguments[0]))
assert len(run.predict(numpy.ones((1, 4)))) == 1
assert dict(os.environ) == before and b"CUDA_VISIBLE_DEVICES" not in seen
"""
    arguments = sys.executable, "-c", script, reference_run
    assert not processes.start(*arguments, env={"CUDA_VISIBLE_DEVICES": None}).finish()
