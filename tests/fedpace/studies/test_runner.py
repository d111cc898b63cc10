"""Studies from start to finish, with their runs trained in memory."""

import json
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest

import fedpace
from fedpace.report import terminal
from fedpace.runs.starts import InitialWeights
from fedpace.studies import overrides, runner
from fedpace.studies.analysis import Analysis
from fedpace.studies.design import Design
from fedpace.studies.plan import Plan
from fedpace.studies.record import FORMAT
from tests.support import toy
from tests.support.helpers import ROOT, command, table
from tests.support.memory import MemoryPool

STUDY = """
rounds = 3
data.path = "{data}"
train = {{ clients_per_round = 3, batch_size = 5 }}
stragglers.share = 0.5
study.seeds = 2

[arms.FedAvg]

[arms.FedProx]
algorithm.name = "fedprox"
"""


@pytest.fixture
def file(tmp_path, toy_data):
    (tmp_path / "study.toml").write_text(STUDY.format(data=toy_data))
    return tmp_path / "study.toml"


@pytest.fixture
def study_command(file, tmp_path, monkeypatch):
    monkeypatch.setattr("fedpace.runs.pools.WorkerPool", MemoryPool)
    return partial(command, "study", file, "-o", tmp_path / "out")


def append(file, text):
    file.write_text(file.read_text() + text)


def run_study(file, *words):
    """Run the study and load it, without drawing a report."""
    out, pool, changes = file.with_name("out"), MemoryPool(), overrides.from_words(words)
    runner.run_study(partial(Plan, Design.read(file), changes, out, InitialWeights(pool)), pool)
    return fedpace.load(out)


def test_finished_runs_stay_in_the_report_beside_a_value_that_the_file_lacks(file):
    append(file, "[grid]\ntrain.epochs = [1, 2]\ntrain.clip = [1, 2]\n")
    run_study(file, "study.seeds=1", "train.epochs=3", "train.clip=1")
    rows = run_study(file, "study.seeds=1", "train.epochs=3", "train.clip=2").summary
    assert sorted((row["train.epochs"], row["train.clip"], row["arm"]) for row in rows) == [
        (3, clip, arm) for clip in (1, 2) for arm in ("FedAvg", "FedProx")
    ]


def test_an_arm_takes_the_finished_run_of_its_equal(file, capsys):
    append(file, '[arms.keeping]\nalgorithm.partial_work = "keep"\n')
    run_study(file, "stragglers.share=0", "arms=keeping")
    study = run_study(file, "stragglers.share=0")
    assert "2 of 4 runs to do" in capsys.readouterr().err
    folders = {row["arm"]: row["folder"] for row in study.runs.where(seed=1)}
    assert folders["FedAvg"] == folders["keeping"]
    # It needs one arm that drops partial work and one that keeps it.
    assert study.decomposition.where(change="keeping partial work")["difference"] == [0]


def test_a_swept_value_is_chosen_at_seeds_that_are_not_reported(file, study_command, tmp_path):
    append(file, "train.lr = [0.0001, 0.001, 0.3]\n[eval]\nvalidation = 0.3\n")
    append(file, "[grid]\ntrain.epochs = [1, 2]\n")
    out, words = tmp_path / "out", ("study.tuning_seeds=7,8", "rounds=8", "study.widen=false")
    study_command(*words)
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
    assert "best train.lr for FedProx was the largest" in (out / "report.html").read_text()
    assert "4 of 24 runs to do" in study_command(*words, "study.seeds=3", "--dry-run").stdout


@pytest.mark.parametrize(
    ("given", "seeds"),
    [("0.0001, 0.001", ["study.tuning_seeds=2"]), ("0.0001, 0.001", []), ("1e38, 1e39", [])],
    ids=["at tuning seeds", "at the reported seeds", "all diverge"],
)
def test_a_sweep_widens_until_its_best_value_is_inside(file, given, seeds):
    append(file, f"train.lr = [{given}]\n[eval]\nvalidation = 0.3\nmetric = 'loss'\n")
    study = run_study(file, "rounds=8", *seeds)
    study.report()
    tried = table(study.path / "tables", "tuning" if seeds else "runs")
    rates = sorted({float(row["train.lr"]) for row in tried if row["arm"] == "FedProx"})
    (chosen,) = study.summary.where(arm="FedProx", chosen=True)["train.lr"]
    # Tenfold steps, as the file has them.
    assert np.diff(np.log10(rates)) == pytest.approx(1)
    if given.startswith("1e38"):
        assert rates[0] == 1e33
    else:
        assert rates[0] == 0.0001 and chosen == rates[-2] >= 0.01
    assert run_study(file, "rounds=8", *seeds).runs.rows == study.runs.rows


def test_it_says_when_no_score_chose_a_value_and_what_the_runs_warned_of(file, tmp_path, capsys):
    samples = np.ones((10, 4), np.float32), np.zeros(10, np.int32)
    mixed = samples[0], np.arange(10, dtype=np.int32) % 3
    data = toy.write(tmp_path / "data", dict.fromkeys("ab", (samples, mixed)), 4)
    append(file, "train.lr = [0.01, 0.1]\n")
    words = "eval.metric=auc", "eval.validation=0.3", "study.seeds=1", "eval.users=9"
    study = run_study(file, f"data.path={data}", *words)
    capsys.readouterr()
    terminal.show(Analysis.read(study.path))
    said = capsys.readouterr()
    assert "FedProx has no validation score to choose by, so it uses its first" in said.out
    assert "Only 2 users have test data" in said.err


@pytest.mark.parametrize("released", ["format-1/study", "study-format-2"])
def test_a_released_study_takes_new_runs_and_is_saved_in_todays_format(released, file, tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures" / released, tmp_path / "out")
    stored = {path: path.read_bytes() for path in out.glob("*/*")}
    assert run_study(file, "study.seeds=1").runs["status"] == ["complete"] * 2
    assert json.loads((out / "study.json").read_text())["format"] == FORMAT
    assert stored == {path: path.read_bytes() for path in stored} != {}
