import json
import re

import dp_accounting as dp
import numpy as np
import pytest

import fedpace
from fedpace.common.config.settings import from_words, to_config
from fedpace.common.errors import InputError
from fedpace.common.privacy.accounting import poisson_epsilon
from fedpace.common.seeding import stream
from fedpace.runs.replay import prepare_replay
from fedpace.server.privacy.guarantees import guarantee_for
from fedpace.server.run.resuming import adopt
from fedpace.server.state import ServerState
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import command, record, table
from tests.support.reference import assert_reached, changes, cohorts, weights_of


def guarantee(users, **keys):
    config = to_config({"privacy.clip": 1} | {key.replace("__", "."): v for key, v in keys.items()})
    return guarantee_for(config, dict.fromkeys(map(str, range(users)), 1))


def clipped_sum(deltas, clip):
    return sum(delta * min(1, clip / np.linalg.norm(delta)) for delta in deltas)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_clipping_noise_and_a_fixed_denominator(uneven, start, sampling):
    noise = {"privacy__noise_multiplier": 0.5, "privacy__noise": "seeded"}
    keys = {"algorithm__partial_work": "drop", "privacy__sampling": sampling}
    run, w, norms = uneven(privacy__clip=0.3, **keys, **noise), start, []
    for number, cohort in cohorts(run):
        deltas = list(changes(w, number, cohort).values())
        norms += map(np.linalg.norm, deltas)
        w = (
            w
            + (clipped_sum(deltas, 0.3) + 0.15 * stream(0, "noise", number).standard_normal(15)) / 4
        )
    assert min(norms) < 0.3 < max(norms) and len(norms) < 5 * 4
    assert_reached(run, w)


def test_poisson_cohorts_may_be_empty_or_large_and_still_resume_and_replay(quick, toy_data, start):
    keys = {"privacy__clip": 0.3, "privacy__noise_multiplier": 1, "privacy__noise": "seeded"}
    settings = toy.settings(toy_data, rounds=60, train__clients_per_round=1, **keys)
    run, w = quick(settings), start
    drawn = dict(cohorts(run))
    for number in range(1, 61):
        deltas = changes(w, number, drawn.get(number, {})).values()
        w = w + clipped_sum(deltas, 0.3) + 0.3 * stream(0, "noise", number).standard_normal(15)
    assert_reached(run, w, atol=1e-4)
    assert 30 < len(drawn) < 50 and max(map(len, drawn.values())) >= 3
    assert memory.replays_exactly(run)
    # A crash leaves rows of later rounds after a checkpoint whose own round has none.
    empty = next(number for number in range(2, 60) if number not in drawn)
    shorter = quick(settings | {"rounds": empty})
    (shorter / "ledger.csv").write_bytes((run / "ledger.csv").read_bytes()[:-9])
    folder = RunFolder(shorter)
    adopt(folder.record, to_config(settings))
    assert record(memory.finish(folder))["model_sha256"] == record(run)["model_sha256"]


def test_secret_cohorts_take_each_user_independently(quick):
    keys = {"privacy.clip": 1, "privacy.noise_multiplier": 1, "train.steps": 1, "eval.every": 999}
    rows = table(quick(keys | {"rounds": 200, "train.clients_per_round": 3}), "ledger")
    sizes = np.bincount([int(row["round"]) - 1 for row in rows], minlength=200)
    # Those of Binomial(30, 0.1), within six standard errors.
    assert (sizes.mean(), sizes.var()) == (pytest.approx(3, abs=0.7), pytest.approx(2.7, abs=1.8))
    assert len({row["user"] for row in rows}) == 30


@pytest.mark.parametrize(
    ("keys", "multiplier", "relation"),
    [
        ({}, 1.19, "adding or removing one user's data"),
        ({"privacy__sampling": "fixed"}, 4.07, "replacing one user's data"),
    ],
)
def test_the_manuals_example_needs_the_published_multiplier(keys, multiplier, relation):
    found = guarantee(1277, rounds=100, train__clients_per_round=100, privacy__epsilon=4, **keys)
    spent = found.spent(ServerState(100, []))
    assert (found.calibration.noise_multiplier, spent.relation) == (multiplier, relation)
    assert 3.95 < spent.epsilon <= 4


@pytest.mark.parametrize(("noise", "rate", "steps"), [(0.7, 0.01, 3000), (5, 0.3, 20), (1, 0.5, 1)])
def test_the_accountants_coarser_grid_costs_under_a_hundredth(noise, rate, steps):
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    fine = dp.pld.PLDAccountant().compose(step, steps).get_epsilon(1e-5)
    assert 0.999 * fine < poisson_epsilon(noise, rate, steps, 1e-5) < 1.01 * fine


@pytest.mark.parametrize(("sampling", "clips"), [("poisson", 1), ("fixed", 2)])
def test_without_sampling_epsilon_is_that_of_one_gaussian(uneven, sampling, clips):
    settings = {"privacy__clip": 1, "privacy__noise_multiplier": 10, "privacy__sampling": sampling}
    everyone = record(uneven(train__clients_per_round=5, **settings))["privacy"]
    assert everyone["epsilon"] == pytest.approx(dp.get_epsilon_gaussian(10 / clips / 5**0.5, 1e-5))
    sampled = record(uneven(train__clients_per_round=1, **settings))["privacy"]
    assert sampled["epsilon"] < everyone["epsilon"] / 1.7
    assert "1 of 5 users a round" in sampled["sampling"]
    no_noise = uneven(privacy__clip=1, privacy__noise_multiplier=0)
    assert record(no_noise)["privacy"]["epsilon"] is None and not (no_noise / "public").exists()


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_drawing_fewer_users_never_costs_more(sampling):
    keys = {"privacy__noise_multiplier": 1, "privacy__sampling": sampling}
    most, everyone = (
        guarantee(30, train__clients_per_round=cohort, **keys).spent(ServerState(50, [])).epsilon
        for cohort in (29, 30)
    )
    assert most <= everyone


@pytest.mark.parametrize("keys", [{}, {"privacy__secure_aggregation": True}])
def test_an_adaptive_clip_follows_the_votes_and_shares_the_budget(uneven, start, keys):
    noise = {"privacy__noise_multiplier": 0.05, "privacy__noise": "seeded"}
    run = uneven(privacy__clip="auto", privacy__sampling="fixed", rounds=12, **noise, **keys)
    shares = []
    # Andrew et al., theorem 1, with noise of a twentieth of the cohort on the votes.
    w, clip, multiplier = start, 0.1, (0.05**-2 - (2 * 0.2) ** -2) ** -0.5
    for (number, cohort), row in zip(cohorts(run), table(run, "rounds"), strict=True):
        assert float(row["clip"]) == pytest.approx(clip)
        deltas, draws = (
            changes(w, number, cohort).values(),
            stream(0, "noise", number).normal(size=16),
        )
        w = w + (clipped_sum(deltas, clip) + multiplier * clip * draws[:15]) / 4
        votes = sum((np.linalg.norm(delta) <= clip) - 0.5 for delta in deltas)
        shares.append(0.5 + np.clip((votes + 0.2 * draws[15]) / 4, -0.5, 0.5))
        clip *= 2 if max(shares) < 0.25 else np.exp(-0.2 * (shares[-1] - 0.5))
    assert shares[0] < 0.25 < max(shares[:6])
    assert_reached(run, w, atol=2e-5)


def test_only_what_the_guarantee_covers_is_in_the_public_folder(uneven):
    run = uneven(privacy__clip=1, privacy__epsilon=3, algorithm__name="ditto")
    public = {path.name: path.read_bytes() for path in (run / "public").iterdir()}
    facts = json.loads(public.pop("guarantee.json"))
    assert public == {name: (run / name).read_bytes() for name in ("model.keras", "schema.json")}
    assert facts.keys() == {"format", "unit", "epsilon", "delta", "relation", "sampling"}
    assert facts["epsilon"] == record(run)["privacy"]["epsilon"]
    assert list(run.glob("user-states/*"))
    found = fedpace.load(run)
    for shown in (found.verdict, command("resume", run).stdout):
        assert "adding or removing one user's data" in shown


def test_an_epsilon_is_turned_into_its_noise(uneven, tmp_path):
    keys = {"privacy__clip": 1, "train__clients_per_round": 5}
    secret = record(uneven(privacy__epsilon=2, **keys))
    noise = secret["noise_multiplier"]
    assert 1.97 < secret["privacy"]["epsilon"] <= 2
    assert 1.97 < dp.get_epsilon_gaussian(noise / 5**0.5, 1e-5) <= 2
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
    assert record(run)["privacy"]["epsilon"] is None and not (run / "public").exists()
    for shown in (found.verdict, found.report().read_text(), command("resume", run).stdout):
        assert "seeded noise" in shown and "no guarantee" in shown.replace("privacy ", "")
        assert not re.search(r"psilon (is |of )?1\.7", shown)


@pytest.mark.parametrize(("users", "delta"), [(5, 1e-5), (10**4, 1e-5), (10**6, 1e-7)])
def test_delta_suits_the_population(users, delta):
    assert guarantee(users, privacy__noise_multiplier=1).delta == delta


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
        "privacy.sampling=poisson privacy.secure_aggregation=true",
        "privacy.mechanism=blt stop.fleet_seconds=100",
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
