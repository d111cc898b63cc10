"""Real studies, in real worker processes."""

import re
import signal

import pytest

from tests.support import toy
from tests.support.helpers import command, record, table
from tests.support.processes import rows_so_far, wait_for

STUDY = """
rounds = 8
data.path = "{data}"
train = {{ clients_per_round = 3, batch_size = 5 }}
stragglers.share = 0.5
study.seeds = 2

[arms.FedAvg]

[arms.FedProx]
algorithm.name = "fedprox"
"""
FAILING_ARMS = """
[arms.wild]
train.lr = 1e38
train.engine = "jax"

[arms.broken]
train.epochs = 2
"""


@pytest.fixture
def file(tmp_path, toy_data):
    (tmp_path / "study.toml").write_text(STUDY.format(data=toy_data))
    return tmp_path / "study.toml"


def runs(study):
    return {(row["arm"], int(row["seed"])): row for row in table(study / "tables", "runs")}


@pytest.mark.usefixtures("without_keras")
def test_a_failed_run_stops_no_other_run_and_a_second_call_does_what_is_missing(
    file, tmp_path, quick, toy_data
):
    file.write_text(file.read_text() + FAILING_ARMS)
    (out := tmp_path / "out").mkdir()
    listed = command("study", file, "-o", out, "--dry-run").stdout
    (obstacle := out / re.search(r"broken-seed0-\w+", listed)[0]).touch()
    first = command("study", file, "-o", out, "study.seeds=1", "--jobs", 1, code=1)
    assert "engines draw different initial weights" in first.stderr
    assert "1 run(s) failed" in first.stderr
    statuses = {arm: row["status"] for (arm, _), row in runs(out).items()}
    expected = {"FedAvg": "complete", "FedProx": "complete", "wild": "diverged"}
    assert statuses == expected | {"broken": "failed"}
    assert obstacle.name in (out / "report.html").read_text()

    written = {path: path.stat().st_mtime_ns for path in out.glob("fed*/*")}
    obstacle.unlink()
    assert "5 of 8 runs to do" in command("study", file, "-o", out).stderr
    assert written == {path: path.stat().st_mtime_ns for path in written} != {}
    found = {key: out / row["folder"] for key, row in runs(out).items()}
    assert record(found["broken", 0])["status"] == "complete"

    def plans(arm, seed):
        return [(r["round"], r["user"], r["steps_done"]) for r in table(found[arm, seed], "ledger")]

    assert plans("FedAvg", 0) == plans("FedProx", 0) != plans("FedAvg", 1) == plans("FedProx", 1)
    # A worker that is warm from other runs gives what a run on its own gives.
    alone = toy.settings(toy_data, rounds=8, seed=1, algorithm__name="fedprox")
    alone |= {"train.clients_per_round": 3, "train.lr": 0.1, "stragglers.share": 0.5}
    assert record(quick(alone))["model_sha256"] == record(found["FedProx", 1])["model_sha256"]


def test_a_model_that_cannot_be_built_is_found_before_the_first_run(file, tmp_path):
    wrong = f"arms.FedProx.model.name={toy.model('wrong_classes')}"
    assert "wrong_classes" in command("study", file, "-o", tmp_path / "out", wrong, code=2).stderr
    assert not list(tmp_path.glob("out/*/run.json"))


@pytest.mark.usefixtures("without_keras")
def test_ctrl_c_leaves_no_worker_and_a_run_that_can_resume(file, tmp_path, processes):
    out = tmp_path / "out"
    arguments = ("study", file, "-o", out, "rounds=100000", "--jobs", 1)
    study = processes.fedpace(*arguments)
    wait_for(lambda: any(rows_so_far(run, "rounds") for run in out.glob("*-seed*")))
    assert "Another fedpace command" in command(*arguments, code=2).stderr
    study.send_signal(signal.SIGINT)
    assert "The same command continues" in study.finish(code=130)
    assert not processes.alive()
    assert command(*arguments, "--dry-run").stdout.split().count("interrupted") == 1
