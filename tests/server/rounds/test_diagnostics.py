"""Stopping early, and FedProx's two measures."""

import numpy as np
import pytest

from fedpace.common.config.sections import Stop
from fedpace.common.tasks.metrics import ACCURACY
from fedpace.server.state import EarlyStoppingState
from tests.support.helpers import on_both_engines, record, table
from tests.support.reference import SIZES, cohorts, gradient, local, mean, weights_of


@on_both_engines
def test_dissimilarity_and_inexactness(uneven, start):
    settings = {"rounds": 1, "algorithm__mu": 2}
    run = uneven(measure__dissimilarity=True, measure__inexactness=True, **settings)
    ((_, cohort),), (row,) = cohorts(run), table(run, "rounds")
    gradients = {user: gradient(weights_of(run), user) for user in SIZES}
    spread = np.mean([np.sum((g - mean(gradients)) ** 2) for g in gradients.values()])
    assert float(row["dissimilarity"]) == pytest.approx(spread, rel=1e-4)
    ends = {user: local(start, 1, user, steps, mu=2) for user, steps in cohort.items()}
    gammas = [
        np.linalg.norm(gradient(w, u) + 2 * (w - start)) / np.linalg.norm(gradient(start, u))
        for u, w in ends.items()
    ]
    assert float(row["inexactness"]) == pytest.approx(np.mean(gammas), rel=1e-4)
    assert record(run)["model_sha256"] == record(uneven(**settings))["model_sha256"]


def test_a_run_stops_by_validation_accuracy(uneven):
    settings = {"rounds": 30, "eval__every": 1, "eval__validation": 0.3}
    whole = table(uneven(**settings), "rounds")
    scores = [float(row["validation_accuracy"]) for row in whole]
    best = int(np.argmax(scores))
    assert 0 < best < 29
    run = uneven(stop__target=scores[best], **settings)
    outcome = [record(run)[key] for key in ("status", "stopped", "rounds_done", "model_sha256")]
    assert outcome == ["complete", "target", best + 1, whole[best]["model_sha256"]]
    assert any(row["test_accuracy"] for row in table(run, "users"))
    stalled = record(uneven(stop__patience=2, stop__tolerance=0.99, **settings))
    assert (stalled["stopped"], stalled["rounds_done"]) == ("converged", 3)


def test_small_gains_add_up_and_renew_the_patience():
    watch, stops = EarlyStoppingState(), []
    for accuracy in (0.5, 0.52, 0.54, 0.56, None, 0.4, 0.6, 0.6):
        watch = watch.after(accuracy, Stop(patience=3, tolerance=0.05), ACCURACY)
        stops.append(watch.stopped)
    assert stops == [None] * 7 + ["converged"]
