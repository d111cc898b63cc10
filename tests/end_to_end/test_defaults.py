"""From a table to a score with default options: noise scores as chance, and a signal is learnt."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import fedpace
from fedpace.common.errors import InputError, RunError
from tests.data_prep.files import from_table, sides
from tests.support import toy, zoo
from tests.support.helpers import saved_weights

ROWS = 1500
RNG = np.random.default_rng(0)
COUNT, PATIENT = np.arange(ROWS), RNG.permutation(ROWS) // 10
PATIENT_FEATURES = {f"f{n}": RNG.normal(size=ROWS // 10).round(3)[PATIENT] for n in range(12)}
RANDOM = {"label": RNG.integers(2, size=ROWS // 10)[PATIENT]}
NOISE = {name: RNG.normal(size=ROWS).round(3) for name in PATIENT_FEATURES}
VISITS = {name: PATIENT_FEATURES[name] + NOISE[name] / 100 for name in PATIENT_FEATURES}


def score(train, data, **keys):
    return fedpace.load(train({"data.path": str(data)} | keys)).score


def test_random_labels_score_as_chance_unless_a_patient_is_in_both_splits(train, tmp_path):
    visits = {"record": COUNT, "patient_id": PATIENT} | VISITS | RANDOM
    keys = {"model.name": "mlp", "rounds": 10, "train.epochs": 5, "train.lr": 0.3}
    # 30 patients are tested, so this is three standard errors above a half.
    assert score(train, from_table(visits, tmp_path, users=2, tf=0.8), **keys) < 0.78
    assert score(train, from_table(visits, tmp_path, users=2, group_column="none"), **keys) > 0.9


def test_columns_in_any_units_are_learnt(train, tmp_path):
    risk = 2 * NOISE["f0"] - 2 * NOISE["f1"]
    loans = {"income": 50_000 + 9000 * NOISE["f0"], "rate": 0.05 + NOISE["f1"] / 500}
    label = risk + RNG.logistic(size=ROWS) > 0
    data = from_table(loans | {"label": label}, tmp_path)
    risk, label = risk[tested := sides(data)[1]], label[tested]
    best = mannwhitneyu(risk[label], risk[~label]).statistic / label.sum() / (~label).sum()
    assert score(train, data, rounds=10, **{"eval.metric": "auc"}) == pytest.approx(best, abs=0.01)
    prices = 300_000 + 80_000 * NOISE["f0"] + 5000 * NOISE["f2"]
    data = from_table(loans | {"label": prices}, tmp_path, task="regression")
    assert score(train, data, rounds=20) == pytest.approx(5000, rel=0.2)


def test_item_ids_are_looked_up(train, tmp_path):
    items = {"item_id": PATIENT % 40, "label": RANDOM["label"][PATIENT % 40], "user": COUNT % 3}
    assert score(train, from_table(items, tmp_path), rounds=20) == 1
    scaled = from_table({"n": PATIENT % 5} | NOISE | RANDOM, tmp_path, feature_columns="n,f0,f1,f2")
    with pytest.raises(InputError, match="--embedding-columns n"):
        score(train, scaled, **{"model.name": toy.model("embedding")})


@pytest.mark.parametrize("each", [1, 21])
def test_batchnorm_learns_from_users_of_any_size(train, tmp_path, each):
    table = {"user": COUNT // each, "label": NOISE["f0"] - NOISE["f1"], "a": NOISE["f0"]}
    data = from_table(
        table | {"b": NOISE["f1"]}, tmp_path, task="regression", tf=0.96 if each > 2 else 0.9
    )
    keys = {
        "model.name": zoo.name("batchnorm"),
        "train.batch_size": 19,
        "rounds": 30,
        "eval.every": 30,
    }
    assert score(train, data, **keys) < 0.25 * np.sqrt(2)


def test_weights_of_a_run_with_other_classes_are_refused(train, tmp_path):
    first, second = (
        from_table(NOISE | {"label": np.array(names)[RANDOM["label"]]}, tmp_path)
        for names in (["cat", "dog"], ["ill", "well"])
    )
    run = train({"data.path": str(first), "rounds": 1})
    for given in ({"model.weights": str(run)}, {"model.name": str(run / "model.keras")}):
        with pytest.raises(InputError, match=r"means something else.*--like"):
            train({"data.path": str(second)} | given)
    again = train({"data.path": str(first), "model.weights": str(run), "rounds": 0})
    assert all(map(np.array_equal, saved_weights(again), saved_weights(run)))


def test_an_exception_in_a_local_run_stops_it_with_its_traceback(train, toy_data):
    with pytest.raises(RunError, match=r"(?s)Traceback.*models\.py.*forty-one"):
        train(toy.settings(toy_data, model__name=toy.model("choosy"), train__batch_size="full"))
