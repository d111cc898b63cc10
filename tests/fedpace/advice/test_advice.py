"""Advice from start to finish, with its runs trained in memory."""

import json
import shutil
import tomllib
from unittest.mock import patch

import numpy as np
import pytest
from scipy import stats

import fedpace
from fedpace.advice.record import FORMAT, AdviceRecord
from fedpace.common.config.settings import flatten, from_file
from tests.support import memory, toy
from tests.support.helpers import ROOT, command, record, table

GIVEN = {"fleet.name": "phones", "stop.fleet_seconds": 40, "train.batch_size": 50}
# Little is left to search.
NARROW = {"rounds": 4, "algorithm.name": "fedavg", "algorithm.server_lr": 1, "train.steps": 2}


def write_data(folder, shift=0):
    """Write enough samples for one seed to a trial. `shift` spoils the test labels."""
    rng = np.random.default_rng(0)

    def samples(count, by):
        x = rng.normal(size=(count, 4)).astype(np.float32)
        return x, ((x[:, :3] + rng.normal(0, 0.3, (count, 3))).argmax(axis=1) + by).astype("i4") % 3

    return toy.write(folder, {user: (samples(650, 0), samples(100, shift)) for user in "abcd"})


def advise(data, settings, out, **options):
    pool = memory.MemoryPool()
    # Drawing the finalists' own report would take longer than the search.
    with (
        patch("fedpace.runs.pools.WorkerPool", lambda _: pool),
        patch("fedpace.advice.adviser.write_report"),
    ):
        return fedpace.advise(data, settings, out=out, **{"seeds": 3} | options), pool.configs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def advised(data, tmp_path_factory):
    return advise(data, GIVEN, tmp_path_factory.mktemp("advice") / "out")


def test_best_toml_gives_the_run_that_the_verdict_is_about(advised, quick):
    advice, configs = advised
    assert flatten(tomllib.loads((advice.path / "best.toml").read_text())) == advice.best
    first = advice.finalists.runs.where(seed=0)[0]
    again = quick(from_file(advice.path / "best.toml"))
    finalist = advice.finalists.path / first["folder"]
    assert record(again)["model_sha256"] == record(finalist)["model_sha256"]
    assert first["test_accuracy"] > 0.75
    searched = {config.seed for config in configs if config.eval.validation}
    assert not searched & set(advice.finalists.runs["seed"])
    assert not (advice.path / "running").exists()


@pytest.mark.parametrize(("seeds", "is_tie"), [(3, False), (2, True)])
def test_the_verdict_follows_students_interval(advised, data, tmp_path, seeds, is_tie):
    advice, _ = advise(data, GIVEN, shutil.copytree(advised[0].path, tmp_path / "out"), seeds=seeds)
    arms = list(dict.fromkeys(advice.finalists.runs["arm"]))
    best, other = (advice.finalists.runs.where(arm=arm)["test_accuracy"] for arm in arms[:2])
    low, high = stats.ttest_rel(best, other).confidence_interval(1 - 0.05 / (len(arms) - 1))
    assert f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})" in advice.verdict
    assert (low < 0 < high) == is_tie
    claim = f"cannot be told apart from {arms[1]}" if is_tie else f"It beats {arms[1]}"
    assert claim in advice.verdict and claim in (advice.path / "report.html").read_text()
    assert len(table(advice.path, "trials")) == len(advice.trials) > 30


def test_test_data_has_no_part_in_the_choice(data, tmp_path):
    given = NARROW | {"train.batch_size": 50}
    true, _ = advise(data, given, tmp_path / "true")
    spoilt, _ = advise(write_data(tmp_path / "data", shift=1), given, tmp_path / "spoilt")
    assert true.trials.rows == spoilt.trials.rows
    assert true.best["train.lr"] == spoilt.best["train.lr"]
    assert "no better than a constant guess" in spoilt.verdict
    assert "constant guess" not in true.verdict


def test_a_second_call_trains_nothing(advised, data, tmp_path):
    out = shutil.copytree(advised[0].path, tmp_path / "out")
    advice, configs = advise(data, GIVEN, out)
    assert advice.verdict == advised[0].verdict
    # Only what was refused, which is sub-models of a model without hidden layers.
    assert all(config.submodel.is_on for config in configs)
    with pytest.raises(fedpace.InputError, match="advice on other data or settings"):
        advise(data, GIVEN | {"train.lr": 0.1}, out)
    assert (out / "best.toml").read_text() == (advised[0].path / "best.toml").read_text()


def test_a_budget_in_which_nothing_trains_gives_no_advice(data, tmp_path):
    given = NARROW | {"fleet.name": "phones", "stop.fleet_seconds": 0.01}
    with pytest.raises(fedpace.RunError, match=r"Raise stop\.fleet_seconds"):
        advise(data, given, tmp_path)
    assert not (tmp_path / "best.toml").exists()


def test_a_time_limit_gives_the_best_so_far_and_the_same_call_finishes(advised, data, tmp_path):
    # The clock is read once for each run.
    seconds = iter(range(0, 10**6, 10))
    with patch("fedpace.advice.time_limit.time") as clock:
        clock.monotonic = lambda: next(seconds)
        early, configs = advise(data, GIVEN, tmp_path, minutes=3)
    assert len(configs) <= 18 and not early.is_complete
    assert (
        "The time limit ended the search early" in early.verdict
        and (tmp_path / "best.toml").exists()
    )
    later, _ = advise(data, GIVEN, tmp_path)
    assert later.is_complete and later.verdict == advised[0].verdict


def test_private_settings_are_searched_on_public_data_and_keep_their_secret_noise(data, tmp_path):
    given = NARROW | {"privacy.clip": 1, "privacy.noise_multiplier": 0.1}
    advice, configs = advise(
        data, given | {"privacy.public_schema": True}, tmp_path, public_data=True
    )
    assert {config.privacy.noise for config in configs[1:]} == {"seeded"}
    assert "privacy.noise" not in advice.best and "not private" in advice.verdict


def test_bad_input_leaves_nothing_behind_and_overwrites_nothing(data, tmp_path):
    with pytest.raises(fedpace.InputError, match="rmse"):
        advise(data, {"eval.metric": "rmse"}, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "best.toml").write_text("mine")
    assert "already holds best.toml" in command("advise", data, "-o", tmp_path, code=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["best.toml"]


def test_the_released_record_opens_whole():
    folder = ROOT / "tests/fixtures/advice-format-1"
    stored = json.loads((folder / "advice.json").read_text())
    assert AdviceRecord.read(folder).model_dump(mode="json") == stored | {"format": FORMAT}
