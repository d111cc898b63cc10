import shutil

import pytest

from fedpace.common.config.settings import from_words
from fedpace.common.errors import InputError
from fedpace.runs.replay import prepare_replay
from tests.support import memory, toy
from tests.support.helpers import command, record, table
from tests.support.memory import finish
from tests.support.processes import timeless


@pytest.fixture(scope="module")
def settings(toy_data):
    return toy.settings(toy_data, algorithm__name="fedprox", train__epochs=3, stragglers__share=0.4)


@pytest.fixture(scope="module")
def original(quick, settings):
    return quick(settings)


def replayed(run, out, *words):
    replay = prepare_replay(run, from_words(words), out)
    finish(replay.run)
    return replay


def test_an_exact_replay_has_the_same_tables(original, tmp_path):
    assert replayed(original, tmp_path).first_difference() is None
    assert table(tmp_path, "ledger") == table(original, "ledger")
    assert timeless(tmp_path, "rounds") == timeless(original, "rounds")


@pytest.mark.parametrize(
    "word", ["algorithm.partial_work=drop", "algorithm.mu=1", "algorithm.name=fedavg"]
)
def test_what_another_algorithm_would_have_done(quick, settings, original, tmp_path, word):
    # Drawn stragglers are the same for every algorithm, so a fresh run gives the answer too.
    assert replayed(original, tmp_path, word).first_difference() == 1
    fresh = quick(settings | from_words([word]))
    assert record(tmp_path)["model_sha256"] == record(fresh)["model_sha256"]


def test_dropped_work_can_be_kept_after_all(quick, settings, original, tmp_path):
    replayed(quick(settings | {"algorithm.name": "fedavg"}), tmp_path, "algorithm.name=fedprox")
    assert record(tmp_path)["model_sha256"] == record(original)["model_sha256"]


@pytest.mark.parametrize(
    "word",
    [
        "seed=1",
        "rounds=4",
        "train.clients_per_round=2",
        "train.epochs=1",
        "train.steps=3",
        "train.batch_size=4",
        "eval.validation=0.2",
        "stragglers.share=0",
        "algorithm.name=fedsgd",
    ],
)
def test_overrides_that_void_the_ledger_are_refused(original, tmp_path, word):
    with pytest.raises(InputError, match=r"cannot change|only 3 rounds"):
        replayed(original, tmp_path / "again", word)
    assert not (tmp_path / "again").exists()


def test_other_data_is_refused(original, tmp_path):
    other = toy.write(tmp_path / "other", toy.make_users(seed=1))
    with pytest.raises(InputError, match="not the run's data"):
        replayed(original, tmp_path / "again", f"data.path={other}")
    assert not (tmp_path / "again").exists()


def test_the_first_round_that_differs_is_named(train, settings):
    run = train(settings)
    lines = (run / "ledger.csv").read_text().splitlines()
    index = next(i for i, line in enumerate(lines) if line.startswith("2,") and "complete" in line)
    lines[index] = lines[index].replace("complete", "lost")
    # Saved as a spreadsheet would save it.
    (run / "ledger.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert "first differs in round 2" in command("replay", run, code=1).stderr


OVER_SELECTED = {
    "rounds": 3,
    "train.steps": 20,
    "train.lr": 0.01,
    "stragglers.deadline": 1,
    "fleet.over_selection": 0.8,
    "fleet.devices": [
        {"step_rate": 50, "jitter": 0.3, "up_mbps": 0.02, "down_mbps": 0.1, "dropout": 0.1},
        {"step_rate": 10, "jitter": 0.5, "up_mbps": 1},
    ],
}


@pytest.mark.parametrize(
    ("first", "word"),
    [
        ("fedavg", "algorithm.name=fedprox"),
        ("fedprox", "algorithm.name=fedavg"),
        ("fedprox", "algorithm.name=scaffold"),
        ("fedprox", "compression.method=int8"),
    ],
)
def test_a_modelled_replay_has_the_cohorts_and_times_of_a_fresh_run(quick, tmp_path, first, word):
    settings = OVER_SELECTED | {"algorithm.name": first}
    run, again = quick(settings), tmp_path / "again"
    replayed(run, again, word)
    fresh = quick(settings | from_words([word]))
    assert table(again, "ledger") == table(fresh, "ledger") != table(run, "ledger")
    assert timeless(again, "rounds") == timeless(fresh, "rounds")
    assert fleet_seconds(again) == fleet_seconds(fresh) != fleet_seconds(run)
    assert replayed(again, tmp_path / "once more").first_difference() is None


def fleet_seconds(run):
    return [row["fleet_seconds"] for row in table(run, "rounds")]


@pytest.mark.parametrize(
    ("word", "holds"), [("algorithm.mu=1", True), ("compression.method=int8", False)]
)
def test_measured_times_are_kept_only_for_the_same_bytes(quick, toy_data, tmp_path, word, holds):
    settings = toy.settings(toy_data, algorithm__name="fedprox", stragglers__deadline=0.1)
    run, again = quick(settings, memory.devices(toy_data, None, 20)), tmp_path / "again"
    replayed(run, again, word)
    assert all(fleet_seconds(run))
    assert fleet_seconds(again) == (fleet_seconds(run) if holds else [""] * 3)
    assert {bool(row["transfer_seconds"]) for row in table(again, "ledger")} == {holds}
    command("calibrate", again, "-o", tmp_path / "fleet.csv", code=0 if holds else 2)


def test_a_cut_list_of_users_is_not_blamed_on_the_data(original, tmp_path):
    run = shutil.copytree(original, tmp_path / "run")
    (run / "users.csv").write_text("".join((run / "users.csv").read_text().splitlines(True)[:-1]))
    with pytest.raises(InputError, match=r"users\.csv is cut short"):
        replayed(run, tmp_path / "again")
