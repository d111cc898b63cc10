"""Files as the first release wrote them. Never regenerate these; add a folder for a new format."""

import itertools
import json
import shutil

import numpy as np
import pytest

from fedpace.common.data.dataset import Dataset
from tests.support.helpers import ROOT, command, record, table
from tests.support.processes import timeless

RELEASED = ROOT / "tests/fixtures/format-1"
DATA = RELEASED / "data"


def assert_holds(rows, released):
    """Later releases may add columns."""
    assert [{key: row[key] for key in released[0]} for row in rows] == released


def test_a_packed_dataset_holds_what_it_was_made_from():
    packed, grouped = (Dataset.open(f) for f in (ROOT / "tests/fixtures/format-3/data", DATA))
    assert (packed.layout, packed.users) == ("packed", grouped.users)
    for user, split in itertools.product(packed.users, ("train", "test")):
        assert all(map(np.array_equal, packed.read(user, split), grouped.read(user, split)))
    assert all(map(np.array_equal, packed.statistics([0, 3]), grouped.statistics([0, 3])))


def test_a_format_1_dataset_opens():
    assert json.loads(command("inspect", DATA, "--json").stdout)["users"] == 4


@pytest.mark.parametrize("name", ["fedprox", "scaffold", "private"])
def test_a_format_1_run_resumes_and_replays(name, tmp_path):
    interrupted, complete = RELEASED / name / "interrupted", RELEASED / name / "complete"
    run = shutil.copytree(interrupted, tmp_path / "run")
    command("resume", run, "--data", DATA)
    assert record(run)["status"] == "complete"
    assert ("unproven" in str(record(run)["notes"])) == (name == "private")
    assert_holds(table(run, "rounds")[:2], table(interrupted, "rounds"))
    assert_holds(table(run, "ledger"), timeless(complete, "ledger"))

    # With an override, since another CPU than the one that wrote them gives other low bits.
    again = tmp_path / "again"
    command("replay", complete, "train.lr=0.1000001", "--data", DATA, "-o", again)
    losses = [float(table(r, "rounds")[-1]["test_loss"]) for r in (complete, run, again)]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)


def test_a_format_1_study_gives_the_same_summary(tmp_path):
    study = shutil.copytree(RELEASED / "study", tmp_path / "study")
    (study / "summary.csv").unlink()
    command("report", study)
    assert_holds(table(study, "summary"), table(RELEASED / "study", "summary"))


@pytest.mark.parametrize("arithmetic", [1, 2])
def test_a_run_of_an_own_model_goes_on_by_its_own_arithmetic(arithmetic, tmp_path):
    """The first takes the model's softmax for logits, and sends and averages its frozen layer."""
    folder = ROOT / "tests/fixtures/run-format-2"
    run = shutil.copytree(folder / f"arithmetic-{arithmetic}", tmp_path / "run")
    moved = f"model.name={folder / 'model.py'}:build"
    command("resume", run, "rounds=4", moved, "--data", DATA)
    ours, expected = table(run, "rounds")[-1], table(folder, f"ending-{arithmetic}")[-1]
    for column in expected.keys() - {"seconds", "eval_seconds", "model_sha256"}:
        assert float(ours[column] or 0) == pytest.approx(float(expected[column] or 0), rel=1e-4)


def test_an_asynchronous_run_goes_on_with_its_work_in_flight(tmp_path):
    folder = ROOT / "tests/fixtures/run-format-3"
    run = shutil.copytree(folder / "fedbuff", tmp_path / "run")
    command("resume", run, "rounds=6", "--data", DATA)
    assert_holds(table(run, "ledger"), table(folder, "ledger-of-6"))
    losses = [
        float(rows[-1]["test_loss"])
        for rows in (table(run, "rounds"), table(folder, "rounds-of-6"))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_study_with_tuning_seeds_gives_the_same_tables(tmp_path):
    released = ROOT / "tests/fixtures/study-format-2"
    study = shutil.copytree(released, tmp_path / "study")
    (study / "summary.csv").unlink()
    command("report", study)
    assert_holds(table(study, "summary"), table(released, "summary"))
    assert_holds(table(study / "tables", "tuning"), table(released, "tuning"))


def test_a_format_4_run_goes_on_with_its_weights_groups_and_optimiser(tmp_path):
    folder = ROOT / "tests/fixtures/format-4"
    run, moved = shutil.copytree(folder / "run", tmp_path / "run"), f"{folder / 'model.py'}:build"
    command("resume", run, "rounds=4", f"model.name={moved}", "--data", folder / "data")
    ours, expected = table(run, "rounds")[-1], table(folder, "rounds-of-4")[-1]
    for column in ("train_loss", "validation_loss", "test_loss"):
        assert float(ours[column]) == pytest.approx(float(expected[column]), rel=1e-4)
    for name, source in (("tested", "data"), ("all", "table.csv")):
        command("predict", run, folder / source, "-o", tmp_path / f"{name}.csv")
    for row in table(tmp_path, "tested"):
        same = table(tmp_path, "all")[int(row["row"]) - 1]
        assert (row["patient_id"], row["prediction"]) == (same["patient_id"], same["prediction"])
