"""Real studies, in real worker processes."""

import re
import signal
from collections import Counter

import numpy as np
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
TROUBLE = """
[arms.wild]
train.lr = 1e38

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
def test_trouble_stops_no_other_run_and_a_second_call_does_what_is_missing(
    file, tmp_path, quick, toy_data
):
    file.write_text(file.read_text() + TROUBLE)
    (out := tmp_path / "out").mkdir()
    listed = command("study", file, "-o", out, "--dry-run").stdout
    (obstacle := out / re.search(r"broken-seed0-\w+", listed)[0]).touch()
    first = command("study", file, "-o", out, "study.seeds=1", code=1)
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


@pytest.mark.usefixtures("without_keras")
def test_finished_runs_stay_in_the_report_beside_a_value_that_the_file_lacks(file, tmp_path):
    file.write_text(file.read_text() + "[grid]\ntrain.epochs = [1, 2]\ntrain.clip = [1, 2]\n")
    arguments = ("study", file, "-o", tmp_path / "out", "study.seeds=1", "train.epochs=3")
    command(*arguments, "train.clip=1", "--jobs", 1)
    command(*arguments, "train.clip=2", "--jobs", 1)
    rows = table(tmp_path / "out", "summary")
    assert sorted((row["train.epochs"], row["train.clip"], row["arm"]) for row in rows) == [
        ("3", clip, arm) for clip in "12" for arm in ("FedAvg", "FedProx")
    ]


def test_a_model_that_cannot_be_built_is_found_before_the_first_run(file, tmp_path):
    wrong = f"arms.FedProx.model.name={toy.model('wrong_classes')}"
    assert "wrong_classes" in command("study", file, "-o", tmp_path / "out", wrong, code=2).stderr
    assert not list(tmp_path.glob("out/*/run.json"))


@pytest.mark.usefixtures("without_keras")
def test_ctrl_c_leaves_no_worker_and_a_run_that_can_go_on(file, tmp_path, processes):
    out = tmp_path / "out"
    arguments = ("study", file, "-o", out, "rounds=100000", "--jobs", 1)
    study = processes.fedpace(*arguments)
    wait_for(lambda: any(rows_so_far(run, "rounds") for run in out.glob("*-seed*")))
    assert "Another fedpace command" in command(*arguments, code=2).stderr
    study.send_signal(signal.SIGINT)
    assert "The same command continues" in study.finish(code=130)
    assert not processes.alive()
    assert command(*arguments, "--dry-run").stdout.split().count("interrupted") == 1


@pytest.mark.usefixtures("without_keras")
def test_an_arm_takes_the_finished_run_of_its_equal(file, tmp_path):
    out, keeping = tmp_path / "out", '[arms.keeping]\nalgorithm.partial_work = "keep"\n'
    file.write_text(file.read_text() + keeping)
    arguments = "study", file, "-o", out, "stragglers.share=0", "--jobs", 1
    command(*arguments, "arms=keeping")
    assert "2 of 4 runs to do" in command(*arguments).stderr
    assert runs(out)["FedAvg", 1]["folder"] == runs(out)["keeping", 1]["folder"]
    # It needs one arm that drops partial work and one that keeps it.
    gains = {row["change"]: row["difference"] for row in table(out / "tables", "decomposition")}
    assert float(gains["keeping partial work"]) == 0


@pytest.mark.usefixtures("without_keras")
def test_arms_on_two_engines_are_told_that_they_start_apart(file, tmp_path):
    words = "arms.FedProx.train.engine=jax", "study.seeds=1", "rounds=1"
    assert "do not start alike" in command("study", file, "-o", tmp_path / "out", *words).stderr


TUNED = """train.lr = [0.0001, 0.001, 0.3]
[eval]
validation = 0.3
[grid]
train.epochs = [1, 2]
"""


@pytest.mark.usefixtures("without_keras")
def test_a_sweep_is_settled_at_seeds_that_are_not_reported(file, tmp_path):
    file.write_text(file.read_text() + TUNED)
    arguments = "study", file, "-o", (out := tmp_path / "out"), "study.tuning_seeds=7,8"
    command(*arguments, "--jobs", 1)
    tuning, reported = (table(out / "tables", name) for name in ("tuning", "runs"))
    assert len(tuning) == 2 * 3 * 2 and {row["seed"] for row in tuning} == {"7", "8"}
    assert len(reported) == 2 * 2 * 2 and {row["seed"] for row in reported} == {"0", "1"}
    for epochs in "12":
        sums = Counter()
        for row in (row for row in tuning if row["train.epochs"] == epochs):
            sums[row["train.lr"]] += float(row["validation_accuracy"])
        ours = [r for r in reported if (r["train.epochs"], r["arm"]) == (epochs, "FedProx")]
        assert {row["train.lr"] for row in ours} == {max(sums, key=sums.get)}
    assert (out / "figures/across.svg").exists()
    assert "FedProx chose its largest train.lr" in (out / "report.html").read_text()
    assert "4 of 24 runs to do" in command(*arguments, "study.seeds=3", "--dry-run").stdout


@pytest.mark.usefixtures("without_keras")
def test_it_says_when_no_score_chose_a_value_and_what_the_runs_warned_of(file, tmp_path):
    samples = np.ones((10, 4), np.float32), np.zeros(10, np.int32)
    mixed = samples[0], np.arange(10, dtype=np.int32) % 3
    data = toy.write(tmp_path / "data", dict.fromkeys("ab", (samples, mixed)), 4)
    words = f"data.path={data}", "eval.metric=auc", "eval.validation=0.3", "study.seeds=1"
    words += ("eval.users=9",)
    file.write_text(file.read_text() + "train.lr = [0.01, 0.1]\n")
    said = command("study", file, "-o", tmp_path / "out", *words, "--jobs", 1)
    assert "FedProx took the first value" in said.stdout
    assert "Only 2 users have test data" in said.stderr
