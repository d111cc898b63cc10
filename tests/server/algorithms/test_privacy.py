import re

import dp_accounting as dp
import numpy as np
import pytest

import fedpace
from fedpace.common.config.settings import from_words, to_config
from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from fedpace.runs.replay import prepare_replay
from fedpace.server import privacy
from fedpace.server.selection.sampling import Uniform
from tests.support import memory, toy
from tests.support.helpers import command, record
from tests.support.reference import assert_reached, changes, cohorts, weights_of


def test_clipping_noise_and_a_fixed_denominator(uneven, start):
    noise = {"privacy__noise_multiplier": 0.5, "privacy__noise": "seeded"}
    run = uneven(privacy__clip=0.3, algorithm__partial_work="drop", **noise)
    w, norms = start, []
    for number, cohort in cohorts(run):
        assert len(cohort) < 4
        deltas = list(changes(w, number, cohort).values())
        norms += map(np.linalg.norm, deltas)
        total = sum(delta * min(1, 0.3 / np.linalg.norm(delta)) for delta in deltas)
        w = w + (total + 0.3 * 0.5 * stream(0, "noise", number).standard_normal(15)) / 4
    assert min(norms) < 0.3 < max(norms)
    assert_reached(run, w)


def test_epsilon_is_that_of_a_gaussian_with_twice_the_clip(uneven):
    settings = {"privacy__clip": 1, "privacy__noise_multiplier": 10}
    everyone = record(uneven(train__clients_per_round=5, **settings))["privacy"]
    # Five rounds at sensitivity 2 are one Gaussian, whose exact epsilon RDP bounds closely.
    exact = dp.get_epsilon_gaussian(10 / 2 / 5**0.5, 1e-5)
    assert exact < everyone["epsilon"] < 1.15 * exact
    sampled = record(uneven(train__clients_per_round=1, **settings))["privacy"]
    assert sampled["epsilon"] < everyone["epsilon"] / 2
    assert sampled["sampling"] == "1 of 5 users a round, without replacement"
    no_noise = uneven(privacy__clip=1, privacy__noise_multiplier=0)
    assert record(no_noise)["privacy"]["epsilon"] is None


def test_drawing_fewer_users_never_costs_more():
    def epsilon(cohort):
        keys = {"privacy.clip": 1, "privacy.noise_multiplier": 1, "train.clients_per_round": cohort}
        return privacy.spent(config := to_config(keys), Uniform(config), 30, 50).epsilon

    assert epsilon(29) == epsilon(30)


def test_an_epsilon_is_turned_into_its_noise(uneven, tmp_path):
    keys = {"privacy__clip": 1, "train__clients_per_round": 5}
    secret = record(uneven(privacy__epsilon=2, **keys))
    noise = secret["noise_multiplier"]
    assert 1.97 < secret["privacy"]["epsilon"] <= 2
    assert 2 / 1.15 < dp.get_epsilon_gaussian(noise / 2 / 5**0.5, 1e-5) < 2
    assert not any("next to nothing" in note for note in secret["notes"])
    run = uneven(privacy__epsilon=2, privacy__noise="seeded", **keys)
    same = uneven(privacy__noise_multiplier=noise, privacy__noise="seeded", **keys)
    assert record(same)["model_sha256"] == record(run)["model_sha256"]
    shorter = prepare_replay(run, {"rounds": 2}, tmp_path / "again")
    memory.finish(shorter.run)
    assert shorter.first_difference() is None
    assert "just enough" in command("resume", run, "rounds=9", code=2).stderr


def test_a_useless_epsilon_is_told_first(uneven, capsys):
    uneven(privacy__clip=1, privacy__noise_multiplier=0.5)
    said = capsys.readouterr().err
    assert said.index("protects next to nothing") < said.index("round 1/5")


def test_seeded_noise_shows_no_epsilon(uneven):
    run = uneven(privacy__clip=1, privacy__epsilon=1.75, privacy__noise="seeded")
    found = fedpace.load(run)
    assert record(run)["privacy"]["epsilon"] is None
    for shown in (found.verdict, found.report().read_text(), command("resume", run).stdout):
        assert "seeded noise" in shown and "no guarantee" in shown.replace("privacy ", "")
        assert not re.search(r"psilon (is |of )?1\.7", shown)


@pytest.mark.parametrize(("users", "delta"), [(5, 1e-5), (10**4, 1e-5), (10**6, 1e-7)])
def test_delta_suits_the_population(users, delta):
    config = to_config({"privacy.clip": 1, "privacy.noise_multiplier": 1})
    assert privacy.spent(config, Uniform(config), users, 1).delta == pytest.approx(delta)


def test_a_delta_that_allows_a_user_to_be_published_is_refused(uneven):
    with pytest.raises(InputError, match=r"privacy\.delta"):
        uneven(privacy__clip=1, privacy__noise_multiplier=1, privacy__delta=0.2)


def test_noise_is_secret_by_default_has_its_size_and_cannot_be_replayed(uneven, start, tmp_path):
    settings = {"privacy__clip": 1e-6, "privacy__noise_multiplier": 4e4}
    runs = [uneven(rounds=4, **settings) for _ in range(20)]
    noise = np.array([weights_of(run) - start for run in runs])
    # Four rounds of 0.04 / 4. The bounds are six standard errors.
    assert noise.std() == pytest.approx(0.02, rel=0.25)
    assert abs(noise.mean()) < 0.007
    assert len({record(run)["model_sha256"] for run in runs}) == 20
    assert len({str([sorted(cohort) for _, cohort in cohorts(run)]) for run in runs}) > 1
    with pytest.raises(InputError, match="secret"):
        prepare_replay(runs[0], {}, tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "algorithm.weighting=samples",
        "algorithm.aggregate=median",
        "algorithm.name=fednova",
        "algorithm.name=scaffold",
        "algorithm.name=mine.py:Mine",
        "algorithm.mu_rule=adaptive",
        "stop.patience=3 eval.validation=0.1",
        "stop.target=0.5 eval.validation=0.1",
    ],
)
def test_what_voids_the_guarantee_is_refused(words):
    with pytest.raises(InputError, match="guarantee would not hold"):
        to_config(from_words(["privacy.clip=1", "privacy.noise_multiplier=1", *words.split()]))


@pytest.mark.parametrize(
    ("device", "spare", "cause"), [({"availability": 0.5}, 0, "uneven"), ({}, 0.5, "favours quick")]
)
def test_a_fleet_that_skews_the_sample_is_refused(device, spare, cause):
    fleet = {"fleet.devices": [{"step_rate": 1} | device], "fleet.over_selection": spare}
    with pytest.raises(InputError, match=cause):
        to_config({"privacy.clip": 1, "privacy.noise_multiplier": 1} | fleet)


def test_batchnorm_is_refused(train, toy_data):
    with pytest.raises(InputError, match="GroupNormalization"):
        private = {"privacy__clip": 1, "privacy__noise_multiplier": 1}
        train(toy.settings(toy_data, model__name=toy.model("normalising"), **private))
