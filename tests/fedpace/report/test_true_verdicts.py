"""A verdict says no more than was measured."""

import itertools
import json
import shutil

import numpy as np
import pytest
from scipy.stats import binom

import fedpace
from fedpace.runs.starts import InitialWeights
from fedpace.runs.worker_pool import WorkerPool
from fedpace.studies.design import Design
from fedpace.studies.intervals import estimate
from fedpace.studies.plan import Plan
from tests.support.handmade import HandmadeStudy
from tests.support.helpers import ROOT, record


@pytest.fixture
def study(tmp_path):
    return HandmadeStudy(tmp_path / "study")


@pytest.mark.parametrize(("final_part_only", "score"), [(True, 0.4), (False, 0.35)])
def test_a_short_runs_first_rounds_are_not_its_score(tmp_path, final_part_only, score):
    study = HandmadeStudy(tmp_path, last=3)
    study.fields["final_part_only"] = final_part_only
    study.add("A", 0, [0.1, *[None] * 8, 0.3, *[None] * 9, 0.4])
    assert fedpace.load(tmp_path).summary[0]["test_accuracy"] == pytest.approx(score)


@pytest.mark.parametrize(("last", "final_part_only"), [({}, True), ({"last": 3}, False)])
def test_only_a_count_that_was_given_may_reach_further_back(tmp_path, last, final_part_only):
    design = Design.of({"study": last}, "s", tmp_path, tmp_path)
    assert (
        Plan(design, {}, tmp_path / "out", InitialWeights(WorkerPool(1))).record.final_part_only
        == final_part_only
    )


@pytest.mark.parametrize(
    ("finals", "opening"),
    [
        ((0.95, 0.95, 0.82), "A and B score best"),
        ((0.95, 0.9, 0.82), "A scores best"),
        ((0.9,) * 3, "The arms have the same score"),
    ],
)
def test_arms_tie_only_if_all_do(study, finals, opening):
    for arm, final in zip("ABC", finals, strict=True):
        study.add_arm(arm, [final])
    assert fedpace.load(study.folder).verdict.startswith(opening)


@pytest.mark.parametrize(("samples", "clear"), [(40, False), (4000, True)])
def test_seeds_that_agree_on_few_samples_are_not_significant(study, samples, clear):
    for arm, finals in (("A", [0.9, 0.8]), ("B", [0.85, 0.75])):
        study.add_arm(arm, finals, columns={"test_samples": [samples]})
    (row,) = fedpace.load(study.folder).differences.where(measure="test_accuracy")
    assert row["clear"] == clear and row["high"] - row["low"] >= 2 / samples


def test_targets_met_one_evaluation_apart_are_no_significant_saving(tmp_path):
    study = HandmadeStudy(tmp_path, target=0.5)
    for seed in range(5):
        for arm, tenth in (("A", 0.49), ("B", 0.51)):
            study.add(arm, seed, [0.1, *[None] * 8, tenth, *[None] * 9, 0.6])
    verdict = fedpace.load(tmp_path).verdict
    assert "in 10 rounds, while A needs 20 rounds. The saving is not significant." in verdict


def test_equal_arms_are_called_different_at_most_5_percent_of_the_time():
    """Scores that move in steps, with a spread of about one step, as on a small test set."""
    rng, trials, counts = np.random.default_rng(0), 2000, []
    for seeds, others, spread in itertools.product([2, 3, 5], [1, 4], [0.5, 1, 2]):
        shape = trials, 1 + others, seeds
        scores = np.rint(rng.normal(rng.random((trials, 1, seeds)), spread, shape)) / 40
        studies = (scores[:, 1:] - scores[:, :1]).tolist()
        counts.append(
            sum(any(estimate(g, others, 1 / 40).is_significant for g in s) for s in studies)
        )
    assert np.mean(counts) / trials <= 0.05
    # Each design alone has too few trials to be held to 5% without an allowance for chance.
    assert max(counts) <= binom.ppf(0.99, trials, 0.05)


def test_a_lower_error_wins_sweeps_targets_and_the_verdict(tmp_path):
    study = HandmadeStudy(tmp_path, target=12)
    cases = {("A", 0): (20, 20), ("B", 1): (10, 11), ("B", 2): (9, 15)}
    for seed in range(3):
        for (arm, mu), (test, validation) in cases.items():
            scores = {"test_rmse": [30, test + seed * mu / 10], "validation_rmse": [30, validation]}
            entry = {"sweep": {"algorithm.mu": mu}} if mu else None
            study.add(arm, seed, [None] * 2, columns=scores, entry=entry, metric="rmse", guess=19.5)
    loaded = fedpace.load(tmp_path)
    assert loaded.verdict.startswith(
        "B has a better RMSE than A. Test RMSE is 10.1 for B (mu=1) and 20 for A"
    )
    assert "guessing the mean scores 19.5 RMSE. A fails to beat this" in loaded.verdict
    assert "B reaches the target RMSE of 12 in 2 rounds" in loaded.verdict
    assert loaded.summary.where(arm="B", chosen=True)["difference"] == pytest.approx([-9.9])
    assert loaded.plot().axes[0].get_ylabel() == "test RMSE"
    assert "ccuracy" not in json.dumps(loaded.plots()) + loaded._repr_html_()


def test_runs_of_an_earlier_release_get_their_caveats(tmp_path):
    released = ROOT / "tests/fixtures/format-1"
    assert "epsilon is unproven" in fedpace.load(released / "private/complete").verdict
    assert "unproven" not in fedpace.load(released / "fedprox/complete").verdict
    run = shutil.copytree(released / "fedprox/complete", tmp_path / "run")
    fields = record(run)
    fields["config"]["algorithm"]["mu_rule"] = "adaptive"
    (run / "run.json").write_text(json.dumps(fields))
    verdict = fedpace.load(run).verdict
    assert "This run comes from an earlier release" in verdict and "adaptive mu" in verdict
