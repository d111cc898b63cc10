import shutil

import pytest

from common.errors import InputError
from common.settings import from_words
from fedpace.launch import finish
from fedpace.replay import prepare_replay
from tests import toy
from tests.helpers import fedpace, record, table
from tests.processes import timeless


@pytest.fixture(scope="module")
def settings(toy_data):
    return toy.settings(toy_data, algorithm__name="fedprox", train__epochs=3, stragglers__share=0.4)


@pytest.fixture(scope="module")
def original(train, settings):
    return train(settings)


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
def test_what_another_algorithm_would_have_done(train, settings, original, tmp_path, word):
    # Drawn stragglers are the same for every algorithm, so a fresh run gives the answer too.
    assert replayed(original, tmp_path, word).first_difference() == 1
    fresh = train(settings | from_words([word]))
    assert record(tmp_path)["model_sha256"] == record(fresh)["model_sha256"]


def test_dropped_work_can_be_kept_after_all(train, settings, original, tmp_path):
    replayed(train(settings | {"algorithm.name": "fedavg"}), tmp_path, "algorithm.name=fedprox")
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


def test_the_first_round_that_differs_is_named(original, tmp_path):
    run = shutil.copytree(original, tmp_path / "run")
    lines = (run / "ledger.csv").read_text().splitlines()
    index = next(i for i, line in enumerate(lines) if line.startswith("2,") and "complete" in line)
    lines[index] = lines[index].replace("complete", "lost")
    # Saved as a spreadsheet would save it.
    (run / "ledger.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert "first differs in round 2" in fedpace("replay", run, code=1).stderr
