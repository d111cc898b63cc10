"""The report's numbers and verdicts, from runs written by hand. SciPy's t-test is the reference."""

import numpy as np
import pytest
from scipy import stats

import fedpace
from fedpace.common.config.settings import to_config
from tests.support.handmade import HandmadeStudy, write_run


@pytest.fixture
def study(tmp_path):
    return HandmadeStudy(tmp_path / "study", target=0.8)


def row_of(study, arm):
    (row,) = fedpace.load(study.folder).summary.where(arm=arm, chosen=True)
    return row


@pytest.mark.parametrize(("others", "seeds"), [(1, 2), (1, 5), (4, 3)])
def test_intervals_are_paired_and_widened_for_the_number_of_arms(study, others, seeds):
    rng = np.random.default_rng(others)
    scores = rng.uniform(0.3, 0.6, seeds) + rng.normal(0, 0.02, (1 + others, seeds))
    for arm, finals in enumerate(scores):
        study.add_arm(f"arm {arm}", finals)
    for arm in range(1, 1 + others):
        expected = stats.ttest_rel(scores[arm], scores[0]).confidence_interval(1 - 0.05 / others)
        row = row_of(study, f"arm {arm}")
        assert (row["difference_low"], row["difference_high"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("finals", "opening"),
    [
        ([0.32, 0.521, 0.719], "B is more accurate than A."),
        ([0.28, 0.479, 0.681], "A is more accurate than B."),
        ([0.40, 0.49, 0.75], "There is no significant difference"),
        ([0.3, 0.5, 0.7], "There is no significant difference"),
        ([0.9], "B scores best, but one seed is too few to be sure."),
    ],
)
def test_the_verdict_follows_the_interval(study, finals, opening):
    study.add_arm("A", [0.3, 0.5, 0.7])
    study.add_arm("B", finals)
    assert fedpace.load(study.folder).verdict.startswith(opening)


def test_a_score_is_the_mean_of_the_last_evaluations(tmp_path):
    study = HandmadeStudy(tmp_path, last=2)
    study.add("A", 0, [0.9, 0.2, None, 0.4])
    assert row_of(study, "A")["test_accuracy"] == pytest.approx(0.3)


def test_a_swept_value_is_chosen_on_validation_data(study):
    for mu, test, validation in [(0.1, 0.9, 0.5), (1, 0.6, 0.7)]:
        study.add("A", 0, [test], validation=[validation], entry={"sweep": {"algorithm.mu": mu}})
    assert (row_of(study, "A")["algorithm.mu"], row_of(study, "A")["test_accuracy"]) == (1, 0.6)


def test_a_target_that_one_seed_misses_has_no_mean_cost(study):
    clock = {"fleet_seconds": [1, 2, 4]}
    for seed, (steady, lucky) in enumerate([([0.1, 0.8, 0.7], [0.9] * 3), ([0, 0, 1], [0.7] * 3)]):
        study.add("steady", seed, steady, columns=clock)
        study.add("lucky", seed, lucky, columns=clock)
    costs = ["rounds_to_target", "fleet_seconds_to_target", "bytes_to_target", "target_status"]
    assert [row_of(study, "steady")[name] for name in costs] == [2.5, 5, 1000, "reached"]
    missed = [None, None, None, "not reached in 1 of 2 seeds"]
    assert [row_of(study, "lucky")[name] for name in costs] == missed


def test_an_arm_that_diverged_once_does_not_win_on_its_other_seeds(study):
    study.add_arm("A", [0.5, 0.5, 0.5])
    study.add_arm("B", [0.9, 0.91])
    study.add("B", 2, [0.1], status="diverged")
    verdict = fedpace.load(study.folder).verdict
    assert verdict.startswith("A is the only arm that never diverged.")
    assert "B diverged at 1 of 3 seeds" in verdict


def test_missing_and_damaged_runs_are_named_and_hide_nothing(study):
    study.add_arm("A", [0.5, 0.6])
    study.add("A", 2)
    (study.add("A", 3, [0.9]) / "run.json").write_text("{")
    assert row_of(study, "A")["test_accuracy"] == pytest.approx(0.55)
    assert "leave out 2 of 4 runs (1 damaged and 1 missing)" in fedpace.load(study.folder).verdict


def test_work_and_slow_users_come_from_the_ledger(tmp_path):
    trips = {
        "quick": [("complete", 10), ("complete", 10), ("partial", 9)],
        "slow": [("dropped", 3), ("partial", 4), ("lost", 0)],
        "slower": [("dropped", 1), None, ("late", 0)],
    }
    users = {
        "quick": {"test_accuracy": 0.9},
        "slow": {"test_accuracy": 0.2},
        "slower": {"test_accuracy": 0.6, "test_samples": 30},
    }
    (row,) = fedpace.load(write_run(tmp_path / "run", [0.5] * 3, trips=trips, users=users)).summary
    assert [row[f"steps_{kind}"] for kind in ("planned", "done", "thrown_away")] == [80, 37, 4]
    assert (row["slow_accuracy"], row["rest_accuracy"]) == pytest.approx((0.5, 0.9))


def test_a_gain_is_split_into_keeping_partial_work_and_mu(study):
    cells = {("drop", 0): 0.5, ("drop", 1): 0.6, ("keep", 0): 0.8, ("keep", 1): 0.75}
    for (work, mu), accuracy in cells.items():
        config = to_config({"algorithm.partial_work": work, "algorithm.mu": mu})
        study.add_arm(f"{work} {mu}", [accuracy] * 2, config=config.model_dump(mode="json"))
    parts = fedpace.load(study.folder).decomposition
    assert dict(zip(parts["change"], parts["difference"], strict=True)) == pytest.approx(
        {"keeping partial work": 0.3, "then adding mu": -0.05, "both": 0.25, "mu alone": 0.1}
    )


@pytest.mark.parametrize(("gap", "others"), [(0.01, 1), (0.004, 1), (0.01, 4)])
def test_the_seeds_needed_give_80_percent_power(study, gap, others):
    study.add_arm("A", [0.5] * 3)
    for arm in range(others):
        study.add_arm(f"B{arm}", 0.5 + gap + np.array([-0.02, 0, 0.02]))
    (row,) = fedpace.load(study.folder).differences.where(arm="B0", measure="test_accuracy")
    seeds = row["seeds_to_settle"]
    edge = stats.t.ppf(1 - 0.025 / others, seeds - 1)
    assert stats.nct.sf(edge, seeds - 1, gap / 0.02 * seeds**0.5) == pytest.approx(0.8, abs=0.02)
    assert f"{seeds} seeds for B0" in fedpace.load(study.folder).verdict


def test_an_interval_of_accuracies_stays_within_what_is_possible(study):
    study.add_arm("A", [0.9, 0.1])
    study.add_arm("B", [0.1, 0.8])
    assert "-100.0 to +100.0" in fedpace.load(study.folder).verdict.replace("\N{MINUS SIGN}", "-")
