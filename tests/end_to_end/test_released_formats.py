"""Files as earlier releases wrote them. Never regenerate these; add a folder for a new format."""

import hashlib
import itertools
import json
import shutil
from contextlib import suppress
from unittest.mock import Mock

import dp_accounting as dp
import numpy as np
import pytest
from scipy.special import softmax

from fedpace.client.budget import RunBudgets
from fedpace.client.data import BatchOrder
from fedpace.client.engines.registry import keras_engine
from fedpace.common.data.dataset import Dataset
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.seeding import stream
from fedpace.runtimes.site_list import SiteList
from fedpace.server.run.loop import run_to_end
from fedpace.server.run.resuming import adopt, with_changes
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory
from tests.support.helpers import ROOT, command, record, saved_weights, table
from tests.support.processes import timeless
from tests.support.sites import CertifiedTransport, Consortium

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
    facts = record(run)
    assert (facts["status"], facts["format"], facts["migrated_at_round"]) == ("complete", 7, 2)
    assert ("unproven" in str(facts["notes"])) == facts["privacy_unverified"] == (name == "private")
    assert ("adaptive mu followed" in str(facts["notes"])) == (name == "scaffold")
    assert_holds(table(run, "rounds")[:2], table(interrupted, "rounds"))
    assert_holds(table(run, "ledger"), timeless(complete, "ledger"))

    again = tmp_path / "again"
    command("replay", complete, "--data", DATA, "-o", again)
    # An adaptive mu goes on from its value, by today's rule, so only the next round is as it was.
    same = 2 if name == "scaffold" else -1
    then, now = (table(each, "rounds")[same] for each in (complete, run))
    assert now["mu"] == then["mu"]
    assert float(now["train_loss"]) == pytest.approx(float(then["train_loss"]), rel=1e-4)
    if name != "scaffold":
        losses = [float(table(r, "rounds")[-1]["test_loss"]) for r in (complete, run, again)]
        assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)


def test_a_format_1_study_gives_the_same_summary(tmp_path):
    study = shutil.copytree(RELEASED / "study", tmp_path / "study")
    (study / "summary.csv").unlink()
    command("report", study)
    assert_holds(table(study, "summary"), table(RELEASED / "study", "summary"))


CUSTOM = ROOT / "tests/fixtures/run-format-2"
MOVED = f"model.name={CUSTOM / 'model.py'}:build", "--data", DATA


def test_a_format_2_run_of_a_custom_model_goes_on_as_it_would_have(tmp_path):
    run = shutil.copytree(CUSTOM / "arithmetic-2", tmp_path / "run")
    command("resume", run, "rounds=4", *MOVED)
    ours, expected = table(run, "rounds")[-1], table(CUSTOM, "ending-2")[-1]
    for column in expected.keys() - {"seconds", "eval_seconds", "model_sha256"}:
        assert float(ours[column] or 0) == pytest.approx(float(expected[column] or 0), rel=1e-4)


def test_a_run_that_sent_its_frozen_layer_goes_on_without_it(tmp_path):
    """It also took its model's softmax for logits."""
    old, run = CUSTOM / "arithmetic-1", tmp_path / "run"
    with np.load(old / "checkpoint.npz") as arrays:
        before = [arrays[f"arr_{index}"] for index in range(4)]
    done = record(shutil.copytree(old, run))["rounds_done"]
    assert "outputs for logits" in command("resume", run, f"rounds={done + 1}", *MOVED).stderr
    assert [array.shape for array in checkpoint.read(run / "checkpoint.npz").weights] == [
        (4, 3),
        (3,),
    ]
    assert all(map(np.array_equal, saved_weights(run)[:2], before[:2]))
    sent = [
        int(rows[done]["bytes_up"]) for rows in (table(run, "rounds"), table(CUSTOM, "ending-1"))
    ]
    assert sent[0] / sent[1] == 15 / 31
    assert_holds(table(run, "ledger")[: len(table(old, "ledger"))], table(old, "ledger"))

    # The frozen layer is fixed, so the round is that of a linear model under cross-entropy.
    config, dataset, ends, sizes = record(run)["config"], Dataset.open(DATA), [], []
    for row in (
        row for row in table(run, "ledger") if int(row["round"]) > done and int(row["weight"])
    ):
        # The table marks an id such as "=e" as text, for spreadsheets.
        user = row["user"].removeprefix("'")
        (x, y), w, b = dataset.read(user, "train"), *before[2:]
        x = x @ before[0] + before[1]
        order = BatchOrder(
            len(y),
            min(len(y), config["train"]["batch_size"]),
            stream(config["seed"], "batches", done + 1, user),
        )
        for rows, _ in (order.take(1) for _ in range(int(row["steps_done"]))):
            error = (softmax(x[rows] @ w + b, axis=1) - np.eye(3)[y[rows]]) / len(rows)
            w, b = (
                w - config["train"]["lr"] * x[rows].T @ error,
                b - config["train"]["lr"] * error.sum(axis=0),
            )
        ends.append(w)
        sizes.append(int(row["weight"]))
    np.testing.assert_allclose(saved_weights(run)[2], np.average(ends, 0, sizes), atol=1e-5)
    assert "earlier release" in command("replay", run, "--data", DATA).stdout


def test_a_crash_between_the_migrations_two_writes_is_harmless(tmp_path, monkeypatch):
    whole, crashed = (shutil.copytree(CUSTOM / "arithmetic-1", tmp_path / name) for name in "ab")
    command("resume", whole, "rounds=4", *MOVED)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(RunFolder, "save_record", Mock(side_effect=OSError(28, "No space")))
        with suppress(AssertionError, OSError):
            command("resume", crashed, "rounds=4", *MOVED)
    assert record(crashed)["format"] == 1
    assert len(checkpoint.read(crashed / "checkpoint.npz").weights) == 2
    command("resume", crashed, "rounds=4", *MOVED)
    assert timeless(crashed, "rounds") == timeless(whole, "rounds")
    assert record(crashed)["notes"] == record(whole)["notes"]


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


def test_a_model_that_a_new_run_would_refuse_goes_on_with_a_warning(tmp_path):
    """An earlier release only warned of a custom `predict_step`."""
    code = (CUSTOM / "model.py").read_text().replace("model = keras.Sequential", "model = Mine")
    (file := tmp_path / "model.py").write_text(
        f"{code}\n\nclass Mine(keras.Sequential):\n    def predict_step(self, data): ...\n"
    )
    run = shutil.copytree(CUSTOM / "arithmetic-2", tmp_path / "run")
    facts = record(run)
    facts["model"]["source_sha256"] = hashlib.sha256(file.read_bytes()).hexdigest()
    (run / "run.json").write_text(json.dumps(facts))
    words = f"model.name={file}:build", "rounds=4"
    assert "would refuse" in command("resume", run, *words, "--data", DATA).stderr
    ours, expected = (
        float(rows[-1]["test_loss"]) for rows in (table(run, "rounds"), table(CUSTOM, "ending-2"))
    )
    assert ours == pytest.approx(expected, rel=1e-4)
    command("run", *words, f"data.path={DATA}", "-o", tmp_path / "new", code=2)


FORMAT_4 = ROOT / "tests/fixtures/run-format-4"


def assert_goes_on_as_released(run, name):
    ours, expected = table(run, "rounds")[-1], table(FORMAT_4, f"{name}-rounds-of-4")[-1]
    for column in expected.keys() & {"train_loss", "test_loss", "personal_loss"}:
        assert float(ours[column]) == pytest.approx(float(expected[column]), rel=1e-4)


def test_state_that_the_server_stored_moves_to_real_nodes(tmp_path):
    run = shutil.copytree(FORMAT_4 / "personal", tmp_path / "run")
    folder, before = RunFolder(run), {path.name for path in run.glob("user-states/*")}
    adopt(folder.record, with_changes(folder.record, {"rounds": 4, "data.path": str(DATA)}))
    nodes = memory.devices(DATA, 0, 0, state=tmp_path / "sites", engine=keras_engine)
    memory.finish(folder, nodes, model=KerasModel)
    assert_goes_on_as_released(run, "personal")
    assert {path.name for path in run.glob("user-states/*")} < before
    assert checkpoint.read(run / "checkpoint.npz").node_states


def test_a_secure_and_private_run_keeps_its_fixed_cohorts(tmp_path):
    run = shutil.copytree(FORMAT_4 / "secure", tmp_path / "run")
    command("resume", run, "rounds=4", "--data", DATA)
    assert_goes_on_as_released(run, "secure")
    assert record(run)["privacy"]["relation"] == "replacing one user's data"


def test_the_rounds_that_a_crashed_private_run_lost_are_counted(tmp_path):
    """That release could lose several rounds whose models nodes had seen."""
    run = shutil.copytree(FORMAT_4 / "private", tmp_path / "run")
    facts, rounds = record(run), (run / "rounds.csv").read_text().splitlines(keepends=True)
    facts["status"], facts["config"]["rounds"] = "running", 6
    (run / "run.json").write_text(json.dumps(facts))
    (run / "rounds.csv").write_text("".join([*rounds, *(f"{n}{rounds[-1][1:]}" for n in (3, 4))]))
    command("resume", run, "--data", DATA)
    assert record(run)["redrawn_rounds"] == 3
    # Three of four users gain nothing from sampling, so nine rounds are one Gaussian.
    exact = dp.get_epsilon_gaussian(3 / 2 / 9**0.5, 1e-5)
    assert record(run)["privacy"]["epsilon"] == pytest.approx(exact)


@pytest.mark.parametrize("name", ["narrow", "private"])
def test_format_5_goes_on_with_its_pending_submodels_and_its_adaptive_clip(name, tmp_path):
    folder = FORMAT_4.with_name("run-format-5")
    run = shutil.copytree(folder / name, tmp_path / "run")
    model = [f"model.name={folder}/model.py:build"] * (name == "narrow")
    command("resume", run, "rounds=6", *model, "--data", DATA)
    ours, expected = table(run, "rounds")[-1], table(folder, f"{name}-rounds-of-6")[-1]
    for column in (column for column in ("test_loss", "fleet_seconds", "clip") if expected[column]):
        assert float(ours[column]) == pytest.approx(float(expected[column]), rel=1e-4)


def test_format_6_goes_on_without_a_site_and_its_sites_files_open(tmp_path):
    folder = shutil.copytree(FORMAT_4.with_name("run-format-6"), tmp_path / "all")
    run = folder / "run"
    assert "west " in command("status", run).stdout
    command("predict", folder / "out/north", folder / "data/north", "-o", tmp_path / "site.csv")
    command("predict", run, folder / "data/north", "-o", tmp_path / "server.csv")
    assert table(tmp_path, "site") == table(tmp_path, "server")
    assert "scored at east" in command("report", run).stdout
    assert SiteList.read(folder).barred()["west"] == "its certificate has been revoked"
    assert RunBudgets(folder).shortfall("0" * 16, 2, 3, charges=False) == 1

    sites = Consortium(folder)
    nodes = [sites.site(n, folder / "data" / n, engine=keras_engine) for n in ("north", "east")]
    with RunFolder(run) as opened:
        adopt(opened.record, with_changes(opened.record, {"rounds": 10}))
        transport = CertifiedTransport(nodes)
        transport.revoked = {"west"}
        with transport.clock.installed():
            run_to_end(opened, transport, KerasModel)
    losses = [
        float(rows[-1]["test_loss"])
        for rows in (table(run, "rounds"), table(folder, "rounds-of-10"))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
